"""From a config to the images that a run trains on and those that it holds out."""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cifar_jax.config import split_settings
from cifar_jax.data import Dataset, Decoding, Split, match_classes, split_dataset
from cifar_jax.data.families import NO_PICTURES, pictures_in, relatives
from cifar_jax.data.loading import load_other, load_own
from cifar_jax.data.splits import apart, unseen
from cifar_jax.errors import UserError
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.pictures import Pictures, inherited_from, pictures_of


@dataclasses.dataclass(frozen=True)
class Reading:
    """The data as it was at one moment. All the folds and seeds of a command share it."""

    source: Dataset
    extra: Dataset | None

    @property
    def fingerprints(self) -> dict[str, str]:
        extra = {"data.extra": self.extra.fingerprint} if self.extra else {}
        return {"data.source": self.source.fingerprint, **extra}


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """One run's data. Neither it nor an ancestor trains on any picture of `val` or `test`."""

    class_names: tuple[str, ...]
    train: Split
    val: Split | None
    test: Split | None
    extra: Split | None
    decoding: Decoding
    fingerprints: dict[str, str]
    pictures: Pictures


def read_data(config: ConfigDict, arrays: Any = None, resumed: RunFolder | None = None) -> Reading:
    """Load data.source, or the `arrays` that stand for it, and data.extra.

    If the folder `resumed` holds a run of format 1, they are decoded as that run decoded them.
    """
    settings = config.data.to_dict()
    rule = Decoding(config.data.image_size, config.data.fit)
    if resumed and _holds_format_1(resumed):
        rule = Decoding.format_1(config.data.image_size)
    source = load_own(config.data.source if arrays is None else arrays, rule, settings)
    extra = load_other(config.data.extra, rule, settings) if config.data.extra else None
    return Reading(source, extra)


def divide(reading: Reading, config: ConfigDict, resumed: RunFolder | None = None) -> TrainingData:
    """One member's share. A `resumed` run knows what it inherited, so its parent may be gone."""
    inherited = _inherited(config, resumed)
    data = split_dataset(reading.source, **split_settings(config), seen=inherited)
    assert data.train is not None
    val, test, extra = data.val, data.test, _extra(reading, data, config.data.extra)
    pictures = Pictures(pictures_in(data.train, extra), pictures_in(val), inherited)
    if data.decoding.is_format_1:  # Its training images are settled, so the held-out ones yield.
        trained = pictures.trained
        val, test = unseen(val, "validation", trained), unseen(test, "test", trained)
    return TrainingData(
        class_names=data.class_names,
        train=data.train,
        val=val,
        test=test,
        extra=extra,
        decoding=data.decoding,
        fingerprints=reading.fingerprints,
        pictures=pictures,
    )


def _holds_format_1(workdir: RunFolder) -> bool:
    try:
        return workdir.leaves()[0].decoding().is_format_1
    except UserError:  # It holds no run, or none that can be resumed.
        return False


def _inherited(config: ConfigDict, resumed: RunFolder | None) -> np.ndarray:
    if not config.init_from:
        return NO_PICTURES
    if resumed:
        return pictures_of(resumed, config.data.source).inherited
    return inherited_from(config.init_from, config.data.source)


def _extra(reading: Reading, data: Dataset, name: str) -> Split | None:
    """The training images of data.extra, in the run's classes, less what the run holds out."""
    if reading.extra is None:
        return None
    extra = reading.extra.with_range(data.decoding.value_range).train
    if extra is None:
        raise UserError(f"data.extra={name} has no training images. Add some.")
    extra = match_classes(extra, reading.extra.class_names, data.class_names)
    if data.decoding.is_format_1:
        return extra
    everything = [extra, *reading.source.splits.values()]
    return apart(extra, "data.extra", relatives(pictures_in(data.val, data.test), everything))
