"""From a set's name, a path or arrays in memory to a dataset."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from cifar_jax.config.settings import check
from cifar_jax.data import cache, memory, sources
from cifar_jax.data.dataset import Dataset
from cifar_jax.data.decoding import Decoding
from cifar_jax.data.images import UnreadableImages
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

ARRAYS = "(arrays)"  # What a run's data.source says when its data was given in memory.
COLUMN_KEYS = ("image_column", "label_column", "group_column")


class MissingData(UserError):
    """The images that a run was trained on are not at hand."""


def load_dataset(
    source: Any,
    image_size: int | Decoding,
    *,
    image_column: str = "",
    label_column: str = "",
    group_column: str = "",
    unreadable: str = "refuse",
) -> Dataset:
    """Load labelled images, each as a square of RGB. The keywords are the `data.*` settings.

    Args:
        source: A set's name, a path, `(images, labels)`, or a dict of such pairs by split.
        image_size: A rule to follow. For a bare size, the value range is fitted on the data.
    """
    check("data.unreadable", unreadable)
    rule = Decoding.of(image_size)
    columns = dict(zip(COLUMN_KEYS, (image_column, label_column, group_column), strict=True))
    if not isinstance(source, str | os.PathLike):
        for key in filter(columns.get, columns):
            raise UserError(f"data.{key} is for a label table, and arrays have none. Unset it.")
        dataset = cache.load_once(memory.source(source), rule)
    elif source == ARRAYS:
        raise MissingData(
            "The run's data was given as arrays, which a run does not keep. Give them again, as "
            "data=(images, labels) in Python or as an .npz file."
        )
    else:
        dataset = cache.load(sources.find(str(source), **columns), rule, list(columns.values()))

    if dataset.unreadable and not dataset.splits:
        raise UnreadableImages(dataset.unreadable)
    if dataset.unreadable and unreadable == "refuse":
        remedy = "To go on with the rest, use data.unreadable=skip or --skip-unreadable."
        raise UnreadableImages(dataset.unreadable, remedy)
    for file in dataset.unreadable:
        logger.warning("Skipping an image. %s", file.message)
    return dataset if isinstance(image_size, Decoding) else dataset.fit_range()


def load_own(source: Any, rule: Decoding, settings: Mapping[str, Any]) -> Dataset:
    """Load a run's data.source under its `settings`, which are its config's `data` section."""
    keywords = {key: settings[key] for key in (*COLUMN_KEYS, "unreadable") if key in settings}
    return load_dataset(source, rule, **keywords)


def load_other(source: Any, rule: Decoding, settings: Mapping[str, Any]) -> Dataset:
    """Load further data for a run. It need not have the columns that the run's `settings` name."""
    for absent in (["group_column"], COLUMN_KEYS):
        if not any(settings.get(key) for key in absent):
            continue
        try:
            return load_own(source, rule, settings)
        except UnreadableImages:
            raise
        except UserError:
            settings = {**settings, **dict.fromkeys(absent, "")}
    return load_own(source, rule, settings)
