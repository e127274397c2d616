"""A model's features, its head and the order of its layers.

A `Network` declares its features and head. In any other Linen model, the head is the last
`nn.Dense` that it calls, which is found by intercepting its calls.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from cifar_jax.errors import UserError
from cifar_jax.models.network import Network
from cifar_jax.ops.backend import plain_xla


def declares_head(model: nn.Module) -> bool:
    """Whether the model is `classify` after `features`, so that the two can be run apart."""
    return type(model).__call__ is Network.__call__


def head_inputs(model: nn.Module, variables: Any, images: jax.Array) -> jax.Array:
    """What `apply_head` takes, in float32: [N, F], or for `nin` a map [N, h, w, F]."""
    _require_declared(model)
    return model.apply(variables, images, train=False, method="features").astype(jnp.float32)  # type: ignore[union-attr]


def apply_head(model: nn.Module, variables: Any, inputs: jax.Array) -> jax.Array:
    """Logits [N, C] from `head_inputs`. Only `variables["params"]["head"]` is read."""
    _require_declared(model)
    return model.apply(variables, inputs, method="classify")  # type: ignore[return-value]


def logits_and_features(
    model: nn.Module, variables: Any, images: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Evaluates the model: logits [N, C] and its head's input, float32 [N, F].

    A head that is applied at every position of a map gives that map's mean.
    """
    if declares_head(model):
        inputs = head_inputs(model, variables, images)
        logits = apply_head(model, variables, inputs)
    else:
        logits, _, inputs = _watch_head(model, lambda: model.apply(variables, images, train=False))
    return logits, inputs.astype(jnp.float32).mean(axis=tuple(range(1, inputs.ndim - 1)))


def head_path(model: nn.Module, images: Any) -> tuple[str, ...]:
    """The keys that lead to the head inside `variables["params"]`. Computes nothing."""
    if declares_head(model):
        return ("head",)
    return _watch_head(model, lambda: variable_shapes(model, images))[1]


def variable_shapes(model: nn.Module, images: Any) -> Any:
    """The tree that `model.init` would give, with a shape and dtype for each leaf."""
    with plain_xla():  # which traces soonest
        return jax.eval_shape(lambda x: model.init(jax.random.key(0), x, train=False), images)


def layer_order(model: nn.Module, images: Any) -> list[str]:
    """The keys of `variables["params"]` from input to head, for layer-wise learning rates."""
    order: list[str] = []

    def initialise(x: jax.Array) -> None:
        # Flax adds the keys as the layers run. JAX would sort them on the way out.
        order.extend(model.init(jax.random.key(0), x, train=False)["params"])

    with plain_xla():
        jax.eval_shape(initialise, images)
    return order


def _require_declared(model: nn.Module) -> None:
    if not declares_head(model):
        raise UserError(
            f"The head of {type(model).__name__} cannot be run apart from the rest. "
            "Subclass cifar_jax.models.network.Network, and define features, not __call__."
        )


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
