"""The settings as a ConfigDict: its defaults, and checked changes to it."""

import difflib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from cifar_jax.config.settings import LEARNING_RATES, SETTINGS, check
from cifar_jax.errors import UserError


class SuitableRate(FieldReference):
    """A learning rate that follows `optimizer.name` until it is given a value of its own."""

    def __init__(self, name: FieldReference) -> None:
        super().__init__(None, field_type=float)
        self.name = name
        self.rates = dict(LEARNING_RATES)

    def get(self) -> float | None:
        chosen = super().get()
        return self.rates.get(self.name.get()) if chosen is None else chosen

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state  # in copies and pickles, the base class restores only its own fields


def defaults() -> ConfigDict:
    """A config in which a mistyped key is an error. Only `model` takes new keys: its options."""
    config = ConfigDict()
    for key, setting in SETTINGS.items():
        group, _, name = key.rpartition(".")
        if group and group not in config:
            config[group] = ConfigDict()
        (config[group] if group else config)[name] = FieldReference(setting.default, setting.kind)
    del config.optimizer.learning_rate
    config.optimizer.learning_rate = SuitableRate(config.optimizer.get_ref("name"))
    config.lock()
    config.model.unlock()
    return config


def suit_rates(config: ConfigDict, **rates: float) -> None:
    """Give a recipe its own learning rate for each optimizer named."""
    rate = config.optimizer.get_ref("learning_rate")
    rate.rates.update(rates)
    rate.set(None)


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The settings under dotted keys, with lists as tuples, as they were before JSON."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update({f"{key}.{name}": inner for name, inner in flatten(value).items()})
        else:
            flat[key] = _with_tuples(value)
    return flat


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def assign(config: ConfigDict, key: str, value: Any) -> None:
    """Set a dotted key, or say what is wrong with the key or the value."""
    group, _, name = key.rpartition(".")
    if key in SETTINGS:
        check(key, value)
    elif group != "model":
        namesakes = [k for k in SETTINGS if k.endswith(f".{name}") or k == f"{key}.name"]
        near = namesakes or difflib.get_close_matches(key, SETTINGS, n=1, cutoff=0.7)
        remedy = f"Did you mean {' or '.join(near)}?" if near else "docs/config.md lists them."
        raise UserError(f"There is no setting {key}. {remedy}")
    elif not _is_plain(value):
        raise UserError(f"{key} cannot be saved with the run. Use numbers, text or tuples of them.")
    (config[group] if group else config)[name] = value


def resolve(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A checked copy of a config, or of its JSON, with defaults for any missing keys."""
    resolved = defaults()
    for key, value in flatten(config).items():
        assign(resolved, key, value)
    _check_together(resolved)
    return resolved


def input_size(config: ConfigDict) -> int:
    """The side of the images that the model sees."""
    return config.augment.crop or config.data.image_size


def split_settings(config: ConfigDict) -> dict[str, Any]:
    """The keywords of `split_dataset`: runs that share them hold out the same images."""
    data = config.data
    return {
        "validation": data.validation,
        "limit": data.limit,
        "folds": data.folds,
        "fold": data.fold or 0,
    }


def _check_together(config: ConfigDict) -> None:
    data, augment, train = config.data, config.augment, config.train
    conflicts = {
        "data.folds cannot be 1. Use 2 or more, or 0 for no folds.": data.folds == 1,
        f"data.fold={data.fold} is not among data.folds={data.folds} folds, which count from 0. "
        "Lower data.fold or raise data.folds.": data.fold is not None and data.fold >= data.folds,
        f"augment.crop={augment.crop} exceeds data.image_size={data.image_size}. "
        "Lower it, or set it to 0 for the whole image.": augment.crop > data.image_size,
        "augment.pad and augment.cutout must be smaller than the model's input. Lower them.": (
            max(augment.pad, augment.cutout) >= input_size(config)
        ),
        "data.extra and data.extra_slots go together. Set both or neither.": (
            bool(data.extra) != bool(data.extra_slots)
        ),
        "data.extra_slots and data.noise_slots leave no room for training images. "
        "Lower them or raise train.batch_size.": (
            data.extra_slots + data.noise_slots >= train.batch_size
        ),
        "train.resize changes the input size, which preprocess.zca and preprocess.scale=feature "
        "fix. Turn one of them off.": (
            train.resize and (config.preprocess.zca or config.preprocess.scale == "feature")
        ),
        "schedule.name=exponential decays to schedule.floor. Set that above 0.": (
            config.schedule.name == "exponential" and not config.schedule.floor
        ),
        "schedule.warmup and schedule.hold fill the whole run. Lower them.": (
            config.schedule.warmup + config.schedule.hold >= 1
        ),
    }
    for message, conflict in conflicts.items():
        if conflict:
            raise UserError(message)
