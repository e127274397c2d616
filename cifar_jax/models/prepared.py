"""Prediction on CPUs with kernels that are rounded and transformed once, not at each call.

That work is most of the time of a small batch. The results are the same.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax

from cifar_jax.ops.backend import wants_plain
from cifar_jax.ops.bilinear import Bilinear

COLLECTION = "prepared"

_layer: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("layer", default=None)


@functools.partial(jax.jit, static_argnums=0)
def prepare_kernels(model: nn.Module, variables: Any, images: Any) -> Mapping[str, Any]:
    """The collection to add to `variables`. Of `images`, only the size of one matters."""
    with prepared_kernels():
        return model.apply(variables, images, train=False, mutable=[COLLECTION])[1]


@contextlib.contextmanager
def prepared_kernels() -> Iterator[None]:
    """Layers traced inside use their prepared kernel, if any. Do not differentiate them."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        token = _layer.set(context.module)
        try:
            return call(*args, **kwargs)
        finally:
            _layer.reset(token)

    with nn.intercept_methods(intercept):
        yield


def multiply(function: Bilinear, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`function(x, kernel)`, for the one kernel of the layer that is running."""
    layer = _layer.get()
    if layer is None or wants_plain(x, kernel):
        return function(x, kernel)
    if not (layer.has_variable(COLLECTION, "kernel") or layer.is_mutable_collection(COLLECTION)):
        return function(x, kernel)
    prepared = layer.variable(COLLECTION, "kernel", function.prepare, kernel, x.dtype)
    return function.forward_prepared(x, prepared.value).astype(x.dtype)
