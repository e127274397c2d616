"""Prediction on CPUs with kernels that are rounded and transformed once, not at each call.

That work is most of the time of a small batch. The results are the same.
"""

import functools
from typing import Any

import flax.linen as nn
import jax

from cifar_jax.ops.backend import wants_plain
from cifar_jax.ops.bilinear import Bilinear

COLLECTION = "prepared"


def prepare_kernels(model: nn.Module, variables: Any, images: Any) -> dict[str, Any]:
    """`variables` with one more collection, which the layers then read in place of their kernels.

    Of `images` [N, H, W, 3], only the size of one matters. The result is for prediction on a CPU
    at that size: it can be neither trained nor exported.
    """
    return {**variables, **_collection(model, variables, images)}


@functools.partial(jax.jit, static_argnums=0)
def _collection(model: nn.Module, variables: Any, images: Any) -> Any:
    return model.apply(variables, images, train=False, mutable=[COLLECTION])[1]


def multiply(layer: nn.Module, function: Bilinear, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`function(x, kernel)`, by way of the layer's prepared kernel if it has one."""
    # `init` makes every collection mutable, so only a call that singles this one out prepares.
    preparing = layer.is_mutable_collection(COLLECTION) and not layer.is_mutable_collection(
        "params"
    )
    if wants_plain(x, kernel) or not (preparing or layer.has_variable(COLLECTION, "kernel")):
        return function(x, kernel)
    prepared = layer.variable(COLLECTION, "kernel", function.prepare, kernel, x.dtype)
    return function.forward_prepared(x, prepared.value).astype(x.dtype)
