"""Finds the classifier of any Linen model: the last `nn.Dense` that it calls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from cifar_jax.errors import UserError


def logits_and_features(
    model: nn.Module, variables: Any, images: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Evaluates the model: logits [N, C] and its classifier's input, float32 [N, F].

    A classifier that is applied at every position of a map gives that map's mean.
    """
    logits, _, features = _watch_head(model, lambda: model.apply(variables, images, train=False))
    return logits, features.astype(jnp.float32).mean(axis=tuple(range(1, features.ndim - 1)))


def head_path(model: nn.Module, images: Any) -> tuple[str, ...]:
    """The keys that lead to the classifier inside `variables["params"]`. Computes nothing."""

    def initialise() -> Any:
        return jax.eval_shape(lambda x: model.init(jax.random.key(0), x, train=False), images)

    _, path, _ = _watch_head(model, initialise)
    return path


def _watch_head(model: nn.Module, run: Callable[[], Any]) -> tuple[Any, tuple[str, ...], jax.Array]:
    """What `run` returns, with the path and the input of the last Dense that it called."""
    calls = []

    def record(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
            calls.append((context.module.path, args[0] if args else kwargs["inputs"]))
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        result = run()
    if not calls:
        raise UserError(
            f"{type(model).__name__} has no classifier to find: end it with a flax.linen.Dense."
        )
    return result, *calls[-1]
