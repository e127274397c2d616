"""What tells several runs apart: the settings that differ, and a short label made of them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cifar_jax.reports.document import MISSING, setting

MOST_SETTINGS_IN_FULL = 3


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each key on which the runs' flat settings disagree, with every run's value."""
    keys = dict.fromkeys(key for one in settings for key in one)
    table = {key: [one.get(key, MISSING) for one in settings] for key in keys}
    return {key: row for key, row in table.items() if any(value != row[0] for value in row)}


def labels(table: Mapping[str, Sequence[Any]], names: Sequence[str]) -> list[str]:
    """Such as "learning_rate=0.1". Runs that no setting tells apart keep their folders' names."""
    texts = {key: _texts(row) for key, row in table.items() if not key.startswith("log.")}
    keys = list(texts) if len(texts) <= MOST_SETTINGS_IN_FULL else _telling_keys(texts)
    short = [key.removesuffix(".name").rpartition(".")[2] for key in keys]
    words = short if len(set(short)) == len(short) else keys
    found = [
        [f"{word}={texts[key][run]}" for word, key in zip(words, keys, strict=True)]
        for run in range(len(names))
    ]
    return [
        ", ".join(parts if parts and found.count(parts) == 1 else [name, *parts])
        for name, parts in zip(names, found, strict=True)
    ]


def without_common_folder(paths: Sequence[Path]) -> list[str]:
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common).as_posix() for path in paths]


def _texts(values: Sequence[Any]) -> list[str]:
    if all(isinstance(value, str) and Path(value).is_absolute() for value in values):
        return without_common_folder([Path(value) for value in values])
    return [setting(value) for value in values]


def _telling_keys(texts: Mapping[str, Sequence[str]]) -> list[str]:
    """A few keys that tell the runs apart. A recipe or a name brings other settings with it."""

    def kinds(keys: Sequence[str]) -> int:
        return len(set(zip(*(texts[key] for key in keys), strict=True))) or 1

    chosen: list[str] = []
    for key in sorted(texts, key=lambda key: (key != "recipe", not key.endswith(".name"))):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen
