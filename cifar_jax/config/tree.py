"""The settings as a ConfigDict: its defaults, and checked changes to it."""

import difflib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from cifar_jax.config import rules
from cifar_jax.config.fields import Field, SuitableRate, plain
from cifar_jax.config.settings import SETTINGS, check
from cifar_jax.errors import UserError


def defaults() -> ConfigDict:
    """A config in which a mistyped key is an error. Only `model` takes new keys: its options."""
    config = ConfigDict()
    for key, setting in SETTINGS.items():
        group, _, name = key.rpartition(".")
        if group and group not in config:
            config[group] = ConfigDict()
        (config[group] if group else config)[name] = Field(setting.default, setting.kind)
    del config.optimizer.learning_rate
    config.optimizer.learning_rate = SuitableRate(config.optimizer.get_ref("name"))
    config.lock()
    config.model.unlock()
    return config


def field_of(config: ConfigDict | Mapping[str, Any], key: str) -> Field | None:
    """None for a model's option, and in a config that did not begin as `defaults()`."""
    group, _, name = key.rpartition(".")
    holder = config.get(group) if group else config
    field = holder.get_ref(name) if isinstance(holder, ConfigDict) and name in holder else None
    return field if isinstance(field, Field) else None


def is_chosen(config: ConfigDict, key: str) -> bool:
    """Whether the user has set this key, rather than a recipe or nobody."""
    field = field_of(config, key)
    return field is None or field.chosen


def inherit(config: ConfigDict) -> ConfigDict:
    """Mark every present value as a recipe's."""
    for key in SETTINGS:
        if (field := field_of(config, key)) is not None:
            field.inherit()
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
            flat[key] = plain(value)
    return flat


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
    """A checked copy of a config, or of its JSON, with defaults for any missing keys.

    Every setting in it takes effect: one that would not is refused if the user chose it, and is
    reset if a recipe did.
    """
    resolved = copy_of(config)
    rules.check_together(resolved)
    for key, reason in rules.unused(resolved).items():
        drop_unused(resolved, key, reason)
    follow_choices(resolved)
    return resolved


def follow_choices(config: ConfigDict) -> None:
    """Change what a recipe set where the user's choice of another key has outdated it."""
    optimizer = config.optimizer.get_ref("name")
    if optimizer.get() != optimizer.inherited and not is_chosen(config, "optimizer.rate_factors"):
        fill_in(config, "optimizer.rate_factors", ())  # they were tuned for the recipe's
    if is_chosen(config, "predict.views") and not is_chosen(config, "predict.choose_views"):
        fill_in(config, "predict.choose_views", False)


def copy_of(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A copy in which each key is checked, but not how they go together."""
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"{config!r} is no config. Make one with cifar_jax.get_config(RECIPE).")
    copy = defaults()
    for key, value in flatten(config).items():
        assign(copy, key, value)
        field, original = field_of(copy, key), field_of(config, key)
        if field is not None and original is not None:
            field.inherited, field.chosen = original.inherited, original.chosen
    return copy


def drop_unused(config: ConfigDict, key: str, reason: str) -> None:
    """Reset a setting that has no effect, for the `reason` given, unless the user chose it."""
    value, default = config[key], SETTINGS[key].default if key in SETTINGS else None
    if value != default and is_chosen(config, key):
        raise UserError(f"{key}={value} would have no effect, because {reason}")
    if key not in ("optimizer.name", "optimizer.learning_rate"):
        fill_in(config, key, default)


def fill_in(config: ConfigDict, key: str, value: Any) -> None:
    """Set a key on the user's behalf, so that it does not count as chosen."""
    assign(config, key, value)
    if (field := field_of(config, key)) is not None:
        field.chosen = False


def members_of(config: ConfigDict) -> dict[str, dict[str, int]]:
    """The seeds or folds that a config stands for: each one's folder, and the keys that it sets."""
    if config.seeds > 1:
        seeds = range(config.seed, config.seed + config.seeds)
        return {f"seed-{seed}": {"seed": seed, "seeds": 1} for seed in seeds}
    folds = range(config.data.folds if config.data.fold is None else 0)
    return {f"fold-{fold}": {"data.fold": fold} for fold in folds}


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
