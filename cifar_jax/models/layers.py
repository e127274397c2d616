"""Drop-in Flax layers that are fast on CPUs too. Their fields and variables are Flax's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax import lax

from cifar_jax.models.dropout import Dropout
from cifar_jax.models.normalization import BatchNorm, batch_statistics
from cifar_jax.models.prepared import multiply
from cifar_jax.ops.backend import plain_xla, wants_plain
from cifar_jax.ops.conv import Axis, Convolution, Product
from cifar_jax.ops.pooling import max_pool
from cifar_jax.ops.winograd import Winograd

__all__ = [
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "batch_statistics",
    "convolve",
    "max_pool",
    "plain_xla",
]


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int] = (1, 1),
    padding: str | Sequence[tuple[int, int]] = "SAME",
) -> jax.Array:
    """Convolves `x` [N, H, W, C] with `kernel` [h, w, C, K], in the type of `x`.

    The method depends on the layer's shape alone, never on the batch size.
    """
    sizes, window, (channels, features) = x.shape[1:3], kernel.shape[:2], kernel.shape[2:]
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(sizes, window, strides, padding)
    height, width = map(Axis, sizes, window, strides, [(low, high) for low, high in padding])
    direct, outputs = Convolution(height, width), (height.outputs, width.outputs)
    if wants_plain(x, kernel) or min(outputs) < 1 or math.prod(outputs) * kernel.size < 2**15:
        return direct.plain(x, kernel)  # For tiny layers, because it compiles soonest.
    if tuple(strides) != (1, 1):
        return multiply(direct, x, kernel)
    if window == (1, 1) and height.padding == width.padding == (0, 0):
        return multiply(Product(), x, kernel[0, 0])
    # With few channels, Winograd's transforms cost more than the products that they save.
    if window in ((3, 3), (5, 5)) and min(channels, features) >= 16 and min(outputs) > 1:
        return multiply(Winograd(height, width), x, kernel)
    return multiply(direct, x, kernel)


def _conv_general_dilated(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
    dilations = (*options["lhs_dilation"], *options["rhs_dilation"])
    if (
        dilations == (1, 1, 1, 1)
        and options["feature_group_count"] == 1
        and not options["precision"]
    ):
        return convolve(x, kernel, strides, padding)
    return lax.conv_general_dilated(x, kernel.astype(x.dtype), strides, padding, **options)


def _dot_general(x: jax.Array, kernel: jax.Array, axes: Any, precision: Any = None) -> jax.Array:
    if precision is None:
        return multiply(Product(), x, kernel)
    return lax.dot_general(x, kernel.astype(x.dtype), axes, precision)


def _cast_input(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, *, dtype: Any) -> Any:
    """Leaves the parameters as they are, so that their gradients are summed in float32."""
    return nn.dtypes.promote_dtype(x, kernel, bias, dtype=dtype)[0], kernel, bias


class Conv(nn.Conv):
    """`nn.Conv`, which on CPUs runs as matrix products when it is 2-D, undilated and ungrouped."""

    promote_dtype: Callable[..., Any] = _cast_input
    conv_general_dilated: Callable[..., Any] = _conv_general_dilated

    def __call__(self, inputs: jax.Array) -> jax.Array:
        y = super().__call__(inputs)
        return y.astype(self.dtype or y.dtype)


class Dense(nn.Dense):
    """`nn.Dense`, which on CPUs keeps bfloat16's speed in its gradients."""

    promote_dtype: Callable[..., Any] = _cast_input
    dot_general: Callable[..., Any] = _dot_general

    def __call__(self, inputs: jax.Array) -> jax.Array:
        y = super().__call__(inputs)
        return y.astype(self.dtype or y.dtype)
