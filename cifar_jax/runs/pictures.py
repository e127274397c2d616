"""Which pictures a run and its ancestors trained on, and which it held out, by their hashes."""

import dataclasses
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.config import split_settings
from cifar_jax.data import Dataset, Decoding, load_dataset, split_dataset
from cifar_jax.data.families import NO_PICTURES, pictures_in
from cifar_jax.errors import UserError
from cifar_jax.files import atomic
from cifar_jax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

FILE_NAME = "pictures.npz"


@dataclasses.dataclass(frozen=True, eq=False)
class Pictures:
    """Each field is a sorted uint64 array of hashes, as in `Split.origins`."""

    train: np.ndarray  # data.extra included
    val: np.ndarray
    inherited: np.ndarray  # what the ancestors trained on

    @property
    def trained(self) -> np.ndarray:
        """Everything that the weights have been trained on."""
        return np.union1d(self.train, self.inherited)

    def save(self, folder: RunFolder) -> None:
        with atomic(folder.path / FILE_NAME) as draft:
            np.savez(draft, **vars(self))


def pictures_of(
    folder: RunFolder, data: Any = None, descendants: tuple[Path, ...] = ()
) -> Pictures:
    """The record of a folder that holds weights.

    Format 1 kept none, so it is worked out from that run's data, which may have moved to `data`.
    """
    path = folder.path / FILE_NAME
    if not path.exists() and folder.decoding().is_format_1:
        return _work_out(folder, data, descendants)
    try:
        with np.load(path) as arrays:
            return Pictures(arrays["train"], arrays["val"], arrays["inherited"])
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is missing or damaged. Restore a copy of the run.") from error


def inherited_from(parent: str, data: Any = None, descendants: tuple[Path, ...] = ()) -> np.ndarray:
    """What the run in the folder `parent`, and its own ancestors, trained on."""
    records = [pictures_of(leaf, data, descendants) for leaf in RunFolder(parent).leaves()]
    return np.unique(np.concatenate([record.trained for record in records]))


def _work_out(folder: RunFolder, data: Any, descendants: tuple[Path, ...]) -> Pictures:
    config, rule = folder.config(), folder.decoding()
    extra = [more.train for more in _loadable([config.data.extra], rule)]
    inherited, itself = NO_PICTURES, folder.path.resolve()
    # A parent may have been deleted since, or overwritten by its own descendant.
    if config.init_from and RunFolder(config.init_from).has_record() and itself not in descendants:
        inherited = inherited_from(config.init_from, data, (*descendants, itself))

    for dataset in _loadable([config.data.source, data], rule):
        if dataset.fingerprint == folder.record()["fingerprints"]["data.source"]:
            divided = split_dataset(dataset, **split_settings(config))
            return Pictures(pictures_in(divided.train, *extra), pictures_in(divided.val), inherited)
    if changed := next(_loadable([config.data.source], rule), None):
        logger.warning(
            "%s has changed since %s was trained, and a run of format 1 does not list its "
            "pictures. All of that training data counts as trained on.",
            config.data.source,
            folder.path,
        )
        extra += [changed.train, None if config.data.validation else changed.val]
    else:
        logger.warning(
            "%s is gone, and a run of format 1 does not list its pictures. Scores cannot leave "
            "out those that %s trained on.",
            config.data.source,
            folder.path,
        )
    return Pictures(pictures_in(*extra), NO_PICTURES, inherited)


def _loadable(sources: list[Any], rule: Decoding) -> Iterator[Dataset]:
    for source in sources:
        try:
            if source:
                yield load_dataset(source, rule, unreadable="skip")
        except UserError:
            continue
