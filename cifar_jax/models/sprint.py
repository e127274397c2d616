"""The net for least training time, after Keller Jordan's airbench (arXiv:2404.00498)."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cifar_jax.errors import UserError
from cifar_jax.models.layers import BatchNorm, Conv, Dense, max_pool

ACTIVATIONS = {"silu": nn.silu, "gelu": nn.gelu, "relu": nn.relu}


class Sprint(nn.Module):
    """A frozen whitening stem, blocks that each halve the map, a global max and a linear head.

    `init` fits the stem to the images it is given, so give it a thousand or so real ones.

    Attributes:
        widths: channels of each block.
        depth: convolutions in a block. From 3, a shortcut spans all but the first.
        activation: "silu", "gelu" or "relu".
        pool_first: the blocks, counted from 0, that pool before their first convolution
            instead of after it, which makes that convolution four times cheaper.
        momentum: the share of BatchNorm's running statistics that a step keeps.
    """

    num_classes: int
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    widths: Sequence[int] = (64, 256, 256)
    depth: int = 2
    activation: str = "silu"
    pool_first: Sequence[int] = ()
    momentum: float = 0.6

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        """Maps standardised images [N, H, W, 3] to float32 logits [N, num_classes]."""
        if self.activation not in ACTIVATIONS:
            raise UserError(
                f"model.activation is {self.activation!r}. Choose from {', '.join(ACTIVATIONS)}."
            )
        activation = ACTIVATIONS[self.activation]

        def conv(x: jax.Array, width: int) -> jax.Array:
            return Conv(width, (3, 3), use_bias=False, kernel_init=identity_init, dtype=self.dtype)(
                x
            )

        def norm(x: jax.Array) -> jax.Array:
            return BatchNorm(
                use_running_average=not train,
                momentum=self.momentum,
                use_scale=False,
                dtype=self.dtype,
                axis_name=self.axis_name,
            )(x)

        def pool(x: jax.Array) -> jax.Array:
            return max_pool(x, 2) if min(x.shape[1:3]) > 1 else x

        x = activation(WhiteningStem(self.dtype, name="stem")(x))
        for block, width in enumerate(self.widths):
            x = conv(pool(x), width) if block in self.pool_first else pool(conv(x, width))
            x = shortcut = activation(norm(x))
            for layer in range(2, self.depth + 1):
                x = norm(conv(x, width))
                x = activation(x + shortcut if layer == self.depth > 2 else x)

        x = x.max(axis=(1, 2)).astype(jnp.float32)
        unit_uniform = nn.initializers.variance_scaling(x.shape[-1], "fan_in", "uniform")
        head = Dense(self.num_classes, use_bias=False, kernel_init=unit_uniform, name="head")
        return head(x / x.shape[-1])


class WhiteningStem(nn.Module):
    """An unpadded 2x2 convolution whose filters whiten the patches seen by `init`.

    Each filter comes with its negative, so the activation that follows loses nothing.
    The filters are kept in `batch_stats`, out of the optimizer's reach; only the bias trains.
    """

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [N, H, W, C] to [N, H - 1, W - 1, 8 C]."""
        corners = [x[:, :-1, :-1], x[:, :-1, 1:], x[:, 1:, :-1], x[:, 1:, 1:]]
        patches = jnp.concatenate(corners, axis=-1)
        filters = self.variable("batch_stats", "filters", whitening_filters, patches).value
        bias = self.param("bias", nn.initializers.zeros, filters.shape[1:])
        return patches.astype(self.dtype) @ filters.astype(self.dtype) + bias.astype(self.dtype)


def whitening_filters(patches: jax.Array, epsilon: float = 5e-4) -> jax.Array:
    """Maps patches [..., D] to float32 [D, 2 D]: a whitening matrix beside its negative."""
    rows = patches.reshape(-1, patches.shape[-1]).astype(jnp.float32)
    second_moment = jnp.matmul(rows.T, rows, precision="highest") / len(rows)
    variances, directions = jnp.linalg.eigh(second_moment)
    filters = directions / jnp.sqrt(jnp.maximum(variances, 0) + epsilon)
    return jnp.concatenate([filters, -filters], axis=1)


def identity_init(
    key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """A uniform kernel [H, W, in, out] whose first filters pass their input channel through."""
    height, width, inputs, outputs = shape
    bound = 1 / math.sqrt(height * width * inputs)
    kernel = jax.random.uniform(key, shape, dtype, -bound, bound)
    identity = jnp.zeros(shape, dtype).at[height // 2, width // 2].set(jnp.eye(inputs, outputs))
    return jnp.where(jnp.arange(outputs) < inputs, identity, kernel)
