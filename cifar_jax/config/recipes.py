"""Find a recipe, and build its config."""

import inspect
import re
import runpy
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path

from ml_collections import ConfigDict

from cifar_jax.config.fields import SuitableRate
from cifar_jax.config.tree import copy_of, field_of, follow_choices, inherit, resolve
from cifar_jax.errors import UserError, suggest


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
    if not isinstance(field_of(config, "optimizer.learning_rate"), SuitableRate):
        config = copy_of(config)  # a recipe may return just what it changes
    config.recipe = f"{path.stem}:{variant}" if variant else path.stem
    if name not in shipped and path.resolve() not in map(Path.resolve, shipped.values()):
        resolve(config)  # refuses what a user's recipe sets in vain
        follow_choices(config)
    return inherit(config)


def check_variant(variant: str, variants: Collection[str]) -> str:
    """For recipes: refuse a variant that they do not have."""
    if variant not in variants:
        raise UserError(f"This recipe has no variant {variant}. {suggest(variant, variants)}")
    return variant
