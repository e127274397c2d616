"""Train image classifiers with JAX. Public names load on first use, so importing stays light."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cifar_jax.api import train
    from cifar_jax.errors import UserError
    from cifar_jax.evaluation import evaluate
    from cifar_jax.inference import Run, load
    from cifar_jax.recipes import get_config

__all__ = ["Run", "UserError", "evaluate", "get_config", "load", "train"]

_HOMES = {
    "Run": "inference",
    "UserError": "errors",
    "evaluate": "evaluation",
    "get_config": "recipes",
    "load": "inference",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
