"""The net for least training time, after Keller Jordan's airbench (arXiv:2404.00498)."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cifar_jax.errors import UserError
from cifar_jax.models.layers import Activation, BatchNorm, Conv, channelwise, convolve, max_pool
from cifar_jax.models.network import Network

ACTIVATIONS = {"silu": nn.silu, "gelu": nn.gelu, "relu": nn.relu}


class Sprint(Network):
    """A frozen whitening stem, blocks that each halve the map, a global max and a linear head.

    `init` fits the stem to the images it is given, so give it a thousand or so real ones.

    Attributes:
        widths: channels of each block.
        depth: convolutions in a block. From 3, a shortcut spans all but the first.
        activation: "silu", "gelu" or "relu".
        pool_first: the blocks, counted from 0, that pool before their first convolution
            instead of after it, which makes that convolution four times cheaper.
        momentum: the share of BatchNorm's running statistics that a step keeps.
        stem_bias: without it no gradient has to pass back through the first convolution.
    """

    widths: Sequence[int] = (64, 256, 256)
    depth: int = 2
    activation: str = "silu"
    pool_first: Sequence[int] = ()
    momentum: float = 0.6
    stem_bias: bool = True

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Maps standardised images [N, H, W, 3] to float32 [N, widths[-1]]."""
        if self.activation not in ACTIVATIONS:
            raise UserError(
                f"model.activation is {self.activation!r}. Choose from {', '.join(ACTIVATIONS)}."
            )
        self.require_size(images, 2)
        activation = ACTIVATIONS[self.activation]

        def conv(x: jax.Array, width: int, *, pooled: bool = False) -> jax.Array:
            # A pool drops the last row and column of an odd map, so they are not computed.
            padding = [(1, 0 if pooled and side % 2 else 1) for side in x.shape[1:3]]
            return Conv(
                width,
                (3, 3),
                padding=padding,
                use_bias=False,
                kernel_init=identity_init,
                dtype=self.dtype,
            )(x)

        def norm(x: jax.Array, shortcut: jax.Array | None = None, *, last: bool) -> jax.Array:
            """BatchNorm, the shortcut if any, and the activation."""
            return BatchNorm(
                use_running_average=not train,
                momentum=self.momentum,
                use_scale=False,
                dtype=jnp.float32 if last else self.dtype,  # Rounded, the final maxima would tie.
                axis_name=self.axis_name,
            )(x, shortcut=shortcut, activation=activation)

        x = WhiteningStem(self.dtype, self.stem_bias, activation, name="stem")(images)
        for block, width in enumerate(self.widths):
            if min(x.shape[1:3]) == 1:
                x = conv(x, width)
            elif block in self.pool_first:
                x = conv(max_pool(x, 2), width)
            else:
                x = max_pool(conv(x, width, pooled=True), 2)
            final = block == len(self.widths) - 1
            x = shortcut = norm(x, last=final and self.depth == 1)
            for layer in range(2, self.depth + 1):
                added = shortcut if layer == self.depth > 2 else None
                x = norm(conv(x, width), added, last=final and layer == self.depth)

        return x.max(axis=(1, 2)) / x.shape[-1]

    @nn.nowrap
    def head_options(self) -> dict[str, Any]:
        return {"use_bias": False, "kernel_init": unit_uniform}


class WhiteningStem(nn.Module):
    """An unpadded 2x2 convolution whose filters whiten the patches seen by `init`.

    Each filter comes with its negative, so the activation that follows loses nothing.
    The filters are kept in `batch_stats`, out of the optimizer's reach; only the bias trains.
    """

    dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    activation: Activation = jax.nn.identity

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [N, H, W, C] to [N, H - 1, W - 1, 8 C]."""
        filters = self.variable("batch_stats", "filters", whitening_filters, x).value
        y = convolve(x.astype(self.dtype), filters, padding="VALID")
        if not self.use_bias:
            return channelwise(self.activation, y)
        bias = self.param("bias", nn.initializers.zeros, y.shape[-1:])
        return channelwise(lambda y, bias: self.activation(y + bias), y, bias)


def whitening_filters(images: jax.Array, epsilon: float = 5e-4) -> jax.Array:
    """Maps images [N, H, W, C] to a float32 kernel [2, 2, C, 8 C] that whitens their patches."""
    corners = [images[:, :-1, :-1], images[:, :-1, 1:], images[:, 1:, :-1], images[:, 1:, 1:]]
    patches = jnp.concatenate(corners, axis=-1).astype(jnp.float32)
    rows = patches.reshape(-1, patches.shape[-1])
    second_moment = jnp.matmul(rows.T, rows, precision="highest") / len(rows)
    variances, directions = jnp.linalg.eigh(second_moment)
    filters = directions / jnp.sqrt(jnp.maximum(variances, 0) + epsilon)
    return jnp.concatenate([filters, -filters], axis=1).reshape(2, 2, images.shape[-1], -1)


def identity_init(
    key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """A uniform kernel [H, W, in, out] whose first filters pass their input channel through."""
    height, width, inputs, outputs = shape
    bound = 1 / math.sqrt(height * width * inputs)
    kernel = jax.random.uniform(key, shape, dtype, -bound, bound)
    identity = jnp.zeros(shape, dtype).at[height // 2, width // 2].set(jnp.eye(inputs, outputs))
    return jnp.where(jnp.arange(outputs) < inputs, identity, kernel)


def unit_uniform(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A uniform matrix of variance 1."""
    return jax.random.uniform(key, shape, dtype, -1) * math.sqrt(3)
