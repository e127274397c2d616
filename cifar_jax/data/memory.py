"""Images and labels that a caller holds in memory, as a source."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cifar_jax.data.cache import Source
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.data.images import as_batch, name_of
from cifar_jax.data.listing import SPLIT_NAMES
from cifar_jax.data.opening import ImageFile
from cifar_jax.data.sources.labels import as_labels, number_classes
from cifar_jax.data.writer import Example, Writer
from cifar_jax.errors import UserError, suggest

NAME = "The data"


def source(data: Any) -> Source:
    """`(images, labels)`, or a dict of such pairs by split. Labels are as in an .npz file."""
    pairs = _pairs(data if isinstance(data, Mapping) else {"train": data})
    class_names, labels = number_classes(
        NAME, None, {split: pair[1] for split, pair in pairs.items()}
    )

    def read(writer: Writer) -> list[str]:
        for split, (images, _) in pairs.items():
            if isinstance(images, np.ndarray):
                writer.add(split, images, labels[split])
                continue
            names = [
                name_of(image) if isinstance(image, ImageFile) else str(position)
                for position, image in enumerate(images)
            ]
            writer.add_files(
                list(map(Example, [split] * len(images), images, labels[split], names))
            )
        return class_names

    return Source(NAME, (), read)


def _pairs(data: Mapping) -> dict[str, tuple[Any, np.ndarray]]:
    pairs: dict[str, tuple[Any, np.ndarray]] = {}
    for key, pair in data.items():
        if (split := SPLIT_NAMES.get(str(key).lower())) is None:
            raise UserError(
                f"There is no split {key}. {suggest(str(key), ('train', 'val', 'test'))}"
            )
        if split in pairs:
            raise UserError(f"The data gives the {split} split twice. Keep one.")
        if pair is None:
            continue
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError(
                'Give data as a path, as (images, labels), or as {"train": (images, labels), ...}.'
            )
        images, labels = as_batch(pair[0]), _labels(pair[1], split)
        if len(images) != len(labels):
            raise UserError(
                f"The {split} split has {len(images):,} images and {len(labels):,} labels. "
                "Give each image one."
            )
        pairs[split] = images, labels
    if not pairs:
        raise UserError("The data has no labelled images. Give (images, labels).")
    return pairs


def _labels(given: Any, split: str) -> np.ndarray:
    labels = np.asarray(given)
    if labels.dtype == object:  # as pandas keeps names
        labels = np.asarray(labels.tolist())
    labels = as_labels(labels, f"The labels of the {split} split")
    if np.unique(labels).tolist() == [NEGATIVE, 1]:
        raise UserError("The label -1 marks an image of no class. Number two classes 0 and 1.")
    return labels
