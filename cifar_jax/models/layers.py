"""Drop-in Flax layers that are fast on CPUs too. Their fields and variables are Flax's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.linen.linear import canonicalize_padding
from jax import lax

from cifar_jax.models.dropout import Dropout
from cifar_jax.models.normalization import Activation, BatchNorm, LayerNorm, batch_statistics
from cifar_jax.models.prepared import multiply
from cifar_jax.ops.backend import plain_xla
from cifar_jax.ops.channelwise import channelwise
from cifar_jax.ops.conv import Convolution, Product
from cifar_jax.ops.depthwise import Depthwise
from cifar_jax.ops.pooling import max_pool
from cifar_jax.ops.tiles import Axis

__all__ = [
    "Activation",
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "LayerNorm",
    "batch_statistics",
    "channelwise",
    "convolve",
    "max_pool",
    "plain_xla",
]

TINY = 2**15  # A layer with fewer products for each image is left to XLA, which compiles sooner.


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int] = (1, 1),
    padding: str | Sequence[tuple[int, int]] = "SAME",
) -> jax.Array:
    """Convolves `x` [N, H, W, C] with `kernel` [h, w, C, K], in the type of `x`.

    A kernel [h, w, 1, C] convolves each channel by itself.
    """
    function = _convolution(x, kernel, strides, padding)
    return (
        function.plain(x, kernel)
        if _is_tiny(function.outputs, kernel.size)
        else function(x, kernel)
    )


def _convolution(x: jax.Array, kernel: jax.Array, strides: Any, padding: Any) -> Convolution:
    sizes, window, channels = x.shape[1:3], kernel.shape[:2], x.shape[3]
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(sizes, window, strides, padding)
    height, width = map(Axis, sizes, window, strides, [(low, high) for low, high in padding])
    kind = Convolution if kernel.shape[2] == channels else Depthwise
    return kind(height, width, channels, kernel.shape[3])


def _is_tiny(positions: Sequence[int], weights: int, limit: int = TINY) -> bool:
    """Whether a layer that is applied at `positions` in each image is too small for a kernel."""
    if any(map(jax.export.is_symbolic_dim, positions)):
        return True
    return math.prod(max(count, 0) for count in positions) * weights < limit


class Conv(nn.Conv):
    """`nn.Conv`, with kernels for CPUs when it is 2-D, undilated, and ungrouped or depthwise.

    Attributes:
        pool: a max pool of the result. It commutes with the bias, so it goes first, leaving less
            to do.
        activation: comes last, in one pass with the bias.
    """

    pool: Callable[[jax.Array], jax.Array] | None = None
    activation: Activation | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if not self._is_usual(inputs):
            y = super().__call__(inputs)
            return _finish(self, self.pool(y) if self.pool else y, None)
        channels = inputs.shape[-1] // self.feature_group_count
        x, kernel, bias = _operands(self, inputs, (*self.kernel_size, channels, self.features))  # type: ignore[misc]
        strides = np.broadcast_to(self.strides or 1, 2).tolist()
        function = _convolution(x, kernel, strides, canonicalize_padding(self.padding, 2))
        tiny = _is_tiny(function.outputs, kernel.size)
        y = function.plain(x, kernel) if tiny else multiply(self, function, x, kernel)
        return _finish(self, self.pool(y) if self.pool else y, bias)

    @nn.nowrap
    def _is_usual(self, inputs: jax.Array) -> bool:
        groups = self.feature_group_count
        dilations = jax.tree.leaves((self.input_dilation, self.kernel_dilation))
        return (
            (inputs.ndim, np.size(self.kernel_size)) == (4, 2)
            and (groups == 1 or groups == inputs.shape[-1] == self.features)
            and all(dilation == 1 for dilation in dilations)
            and self.padding not in ("CIRCULAR", "REFLECT", "CAUSAL")
            and self.mask is self.precision is self.conv_general_dilated is None
        )


class Dense(nn.Dense):
    """`nn.Dense`, with kernels for CPUs. Its `activation` shares a pass with the bias."""

    activation: Activation | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if not (self.precision is self.dot_general is None):
            return _finish(self, super().__call__(inputs), None)
        x, kernel, bias = _operands(self, inputs, (inputs.shape[-1], self.features))
        function = Product(*kernel.shape)
        tiny = _is_tiny(x.shape[1:-1], kernel.size, TINY // 8)
        y = function.plain(x, kernel) if tiny else multiply(self, function, x, kernel)
        return _finish(self, y, bias)


def _finish(layer: Conv | Dense, y: jax.Array, bias: jax.Array | None) -> jax.Array:
    activation = layer.activation
    if bias is None:
        return channelwise(activation, y) if activation else y
    return channelwise(lambda y, bias: activation(y + bias) if activation else y + bias, y, bias)


def _operands(layer: Conv | Dense, x: jax.Array, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The input in the type to compute in, and Flax's kernel and bias.

    The parameters keep their own type, so that their gradients are summed in float32.
    """
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape[-1:], layer.param_dtype)
    return nn.dtypes.promote_dtype(x, kernel, bias, dtype=layer.dtype)[0], kernel, bias
