"""Apply the command line's `--config.KEY=VALUE` flags, and name the run's folder after them."""

import ast
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cifar_jax.config.settings import NAMED_SOURCES, SETTINGS
from cifar_jax.config.tree import assign, flatten, is_chosen

PATH_KEYS = ("data.source", "data.extra", "init_from")
LONGEST_MARK = 60
_WORDS = {"true": True, "false": False, "none": None}


def override(config: ConfigDict, texts: Mapping[str, str]) -> None:
    """Apply `--config.KEY=TEXT` flags."""
    if texts.get("model.name", config.model.name) != config.model.name:
        # The options describe the recipe's own model, but any pretrained one has stochastic depth.
        has_weights = "/" in texts["model.name"] or Path(texts["model.name"]).is_dir()
        for option in set(config.model) - {"name", *["drop_path"] * has_weights}:
            del config.model[option]
    for key, text in texts.items():
        if key.startswith("model.") and key != "model.name" and key[6:] in config.model:
            del config.model[key[6:]]  # an option may change its type, as from 1 to 0.5
        assign(config, key, _parse(text, SETTINGS[key].kind if key in SETTINGS else None))


def _parse(text: str, kind: Any) -> Any:
    if kind is str:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text or "()")
    except (ValueError, SyntaxError, TypeError):
        return tuple(map(_parse_item, text.split(","))) if kind is tuple else text
    if kind is bool and value in (0, 1):
        return bool(value)
    if isinstance(value, list):
        return tuple(value)
    return (value,) if kind is tuple and not isinstance(value, tuple) else value


def _parse_item(text: str) -> Any:
    """One of a list of words, or of pairs such as `head/*=10`."""
    word, equals, value = text.partition("=")
    return (word.strip(), _parse(value.strip(), None)) if equals else word.strip()


def anchor_paths(config: ConfigDict) -> None:
    """Make paths absolute, so that the run finds its data from any folder."""
    settings = flatten(config)
    for key in PATH_KEYS:
        text = settings[key]
        path = Path(text).expanduser()
        exists = path.exists() or any(archive.is_file() for archive in path.parents)
        if text and exists and (key == "init_from" or text not in NAMED_SOURCES):
            # A link to a file stays, since its name tells its layout.
            path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
            assign(config, key, str(path))


def default_workdir(config: ConfigDict, recipe: ConfigDict) -> Path:
    """`runs/<recipe>`, marked with whatever `config` changes, so that runs never collide."""
    original = flatten(recipe)
    changes = {
        key: value
        for key, value in flatten(config).items()
        if value != original.get(key) and is_chosen(config, key) and not key.startswith("log.")
    }
    marks, abridged = [], False
    for key, value in sorted(changes.items(), key=lambda item: item[0].rpartition(".")[2]):
        group, _, name = key.rpartition(".")
        text = f"{value:g}" if isinstance(value, float) else str(value)
        if key in PATH_KEYS:
            text = Path(text).name
            if Path(value).is_relative_to(Path.cwd()):  # so that the project can move
                value = changes[key] = Path(value).relative_to(Path.cwd()).as_posix()
        text = re.sub(r"[^\w.+-]+", "_", text).strip("_")
        ambiguous = sum(known.endswith(f".{name}") for known in SETTINGS) > 1
        marks.append(text if name == "name" else f"{group + '.' if ambiguous else ''}{name}={text}")
        abridged |= text not in (str(value), str(value).removesuffix(".0"))
    mark = "-".join(marks)
    if abridged or len(mark) > LONGEST_MARK:
        digest = hashlib.sha256(repr(changes).encode()).hexdigest()[:6]
        mark = f"{mark[:LONGEST_MARK]}-{digest}"
    return Path("runs") / "-".join(filter(None, [config.recipe.replace(":", "-"), mark]))
