"""Drop-in Flax layers that are fast on CPUs too. Their fields and variables are Flax's own."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.linen.linear import canonicalize_padding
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
    """Convolves `x` [N, H, W, C] with `kernel` [h, w, C, K], in the type of `x`."""
    return _method(x, kernel, strides, padding)(x, kernel)


def _method(x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any) -> Convolution:
    sizes, window, (channels, features) = x.shape[1:3], kernel.shape[:2], kernel.shape[2:]
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(sizes, window, strides, padding)
    height, width = map(Axis, sizes, window, strides, [(low, high) for low, high in padding])
    if wants_plain(x, kernel) or tuple(strides) != (1, 1):
        return Convolution(height, width)
    outputs = (height.outputs, width.outputs)
    if window in ((3, 3), (5, 5)) and min(channels, features) >= 16 and min(outputs) > 1:
        return Winograd(height, width)
    return Convolution(height, width)


class Conv(nn.Conv):
    """`nn.Conv`, which on CPUs runs as matrix products when it is 2-D, undilated and ungrouped."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if not self._is_usual(inputs):
            return super().__call__(inputs)
        shape = (*self.kernel_size, inputs.shape[-1], self.features)  # type: ignore[misc]
        x, kernel, bias = _operands(self, inputs, shape)
        strides = np.broadcast_to(self.strides or 1, 2).tolist()
        method = _method(x, kernel, strides, canonicalize_padding(self.padding, 2))
        outputs = (method.height.outputs, method.width.outputs)
        if wants_plain(x, kernel) or min(outputs) < 1 or math.prod(outputs) * kernel.size < 2**15:
            y = method.plain(x, kernel)
        else:
            y = multiply(self, method, x, kernel)
        return y if bias is None else (y + bias).astype(y.dtype)

    @nn.nowrap
    def _is_usual(self, inputs: jax.Array) -> bool:
        dilations = jax.tree.leaves((self.input_dilation, self.kernel_dilation))
        return (
            (inputs.ndim, np.size(self.kernel_size), self.feature_group_count) == (4, 2, 1)
            and all(dilation == 1 for dilation in dilations)
            and self.padding not in ("CIRCULAR", "REFLECT", "CAUSAL")
            and self.mask is self.precision is self.conv_general_dilated is None
        )


class Dense(nn.Dense):
    """`nn.Dense`, which on CPUs keeps bfloat16's speed in its gradients."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if not (self.precision is self.dot_general is None):
            return super().__call__(inputs)
        x, kernel, bias = _operands(self, inputs, (inputs.shape[-1], self.features))
        y = multiply(self, Product(), x, kernel)
        return y if bias is None else (y + bias).astype(y.dtype)


def _operands(layer: Conv | Dense, x: jax.Array, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The input in the type to compute in, and Flax's kernel and bias.

    The parameters keep their own type, so that their gradients are summed in float32.
    """
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape[-1:], layer.param_dtype)
    return nn.dtypes.promote_dtype(x, kernel, bias, dtype=layer.dtype)[0], kernel, bias
