"""Find a recipe, apply command-line overrides to it, and name its run folder."""

import ast
import hashlib
import inspect
import math
import re
import runpy
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cifar_jax.config.settings import NAMED_SOURCES, SETTINGS
from cifar_jax.config.tree import SuitableRate, assign, flatten, resolve, suit_rates
from cifar_jax.errors import UserError, suggest

PATH_KEYS = ("data.source", "data.extra", "init_from")
LONGEST_MARK = 60
_WORDS = {"true": True, "false": False, "none": None}


def list_recipes() -> dict[str, Path]:
    """The shipped recipes: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def get_config(recipe: str | Path) -> ConfigDict:
    """The settings of a shipped recipe or a Python file; `name:variant` picks a variant."""
    name, variant = str(recipe), None
    if match := re.fullmatch(r"(.+):([^/\\]+)", name):
        name, variant = match.groups()
    shipped = list_recipes()
    path = shipped.get(name, Path(name).expanduser())
    if not path.is_file():
        raise UserError(f"There is no recipe {name}. {suggest(path.stem, shipped)}")
    build = runpy.run_path(str(path)).get("get_config") if path.suffix == ".py" else None
    if build is None:
        raise UserError(f"{path} is not a recipe. Give a Python file that defines get_config().")
    if variant and not inspect.signature(build).parameters:
        raise UserError(f"{name} has no variants. Leave out :{variant}.")

    try:
        config = build(variant) if variant else build()
    except (AttributeError, KeyError, TypeError) as error:  # how a locked config refuses a typo
        reason = str(error).strip("'").replace("\\n", "\n").splitlines()
        line = traceback.extract_tb(error.__traceback__)[1:2]
        where = f"{path}, line {line[0].lineno}" if line else path
        raise UserError(
            f"{where}: {reason[0].split(' Other fields')[0]} See docs/config.md."
        ) from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config() in {path} returns no settings. End it with `return config`.")
    if not _from_defaults(config):
        config = resolve(config)
    config.recipe = f"{path.stem}:{variant}" if variant else path.stem
    # The recipe's rate belongs to the recipe's optimizer: another name brings another rate.
    suit_rates(config, **{config.optimizer.name: config.optimizer.learning_rate})
    return config


def _from_defaults(config: Any) -> bool:
    """A recipe may instead return a ConfigDict or dict that holds only what it changes."""
    return (
        isinstance(config, ConfigDict)
        and "learning_rate" in config.get("optimizer", {})
        and isinstance(config.optimizer.get_ref("learning_rate"), SuitableRate)
    )


def check_variant(variant: str, variants: Collection[str]) -> str:
    """For recipes: refuse a variant that they do not have."""
    if variant not in variants:
        raise UserError(f"This recipe has no variant {variant}. {suggest(variant, variants)}")
    return variant


def use_muon(config: ConfigDict, *, batch_size: int) -> None:
    """For recipes: the `sprint` model's optimizer, tuned for a batch of 1536, at another size.

    Muon's steps have a fixed length, so its rate follows the square root of the batch size. The
    plain gradient steps of biases and head, and the decay, follow the size itself.
    """
    root = math.sqrt(batch_size / 1536)
    config.train.batch_size = batch_size
    config.optimizer.name = "muon"
    config.optimizer.muon_momentum = 0.655
    config.optimizer.muon_bias_factor = round(390 * root)
    config.optimizer.muon_head_factor = round(3690 * root)
    config.optimizer.muon_renormalize = True
    config.optimizer.momentum = 0.825
    config.optimizer.weight_decay = round(0.04 * root, 4)
    config.optimizer.decayed = "all"
    suit_rates(config, muon=round(0.2255 * root, 4))


def override(config: ConfigDict, texts: Mapping[str, str]) -> None:
    """Apply `--config.KEY=TEXT` flags."""
    if texts.get("model.name", config.model.name) != config.model.name:
        for option in set(config.model) - {"name"}:  # they describe the recipe's own model
            del config.model[option]
    for key, text in texts.items():
        if key.startswith("model.") and key != "model.name" and key[6:] in config.model:
            del config.model[key[6:]]  # an option may change its type, as from 1 to 0.5
        assign(config, key, _parse(text, SETTINGS[key].kind if key in SETTINGS else None))


def _parse(text: str, kind: type | None) -> Any:
    if kind is str:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text or "()")
    except (ValueError, SyntaxError, TypeError):
        return text
    if kind is bool and value in (0, 1):
        return bool(value)
    if isinstance(value, list):
        return tuple(value)
    return (value,) if kind is tuple and not isinstance(value, tuple) else value


def anchor_paths(config: ConfigDict) -> None:
    """Make paths absolute, so that the run finds its data from any folder."""
    settings = flatten(config)
    for key in PATH_KEYS:
        text = settings[key]
        path = Path(text).expanduser()
        if text and path.exists() and (key == "init_from" or text not in NAMED_SOURCES):
            assign(config, key, str(path.resolve()))


def default_workdir(config: ConfigDict, recipe: ConfigDict) -> Path:
    """`runs/<recipe>`, marked with whatever `config` changes, so that runs never collide."""
    original = flatten(recipe)
    recipe_rates = recipe.optimizer.get_ref("learning_rate").rates
    changes = {
        key: value
        for key, value in flatten(config).items()
        if value != original.get(key) and not key.startswith("log.")
    }
    if config.optimizer.learning_rate == recipe_rates.get(config.optimizer.name):
        changes.pop("optimizer.learning_rate", None)  # it follows from the name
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
