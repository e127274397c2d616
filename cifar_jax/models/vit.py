"""Vision transformers (Dosovitskiy et al., 2020), with what DINOv2 and CLIP add to them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from cifar_jax.errors import UserError
from cifar_jax.models.layers import Dense, LayerNorm
from cifar_jax.models.network import Network, gelu, rising_rates, small_normal, stochastic_depth

POOLS = ("token", "mean", "both")


def quick_gelu(x: jax.Array) -> jax.Array:
    return x * nn.sigmoid(1.702 * x)


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, heads: int) -> jax.Array:
    """For each query [N, Q, F], a mean of the values [N, T, F], weighted by how the keys match."""

    def by_head(x: jax.Array) -> jax.Array:
        return (
            x.astype(jnp.float32).reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)
        )

    scale = (queries.shape[2] / heads) ** -0.5
    scores = (scale * by_head(queries)) @ by_head(keys).mT
    return (nn.softmax(scores) @ by_head(values)).swapaxes(1, 2).reshape(queries.shape)


class Embedding(nn.Module):
    """Images [N, H, W, 3] to float32 tokens [N, T, F]: the class token, registers, then patches."""

    features: int
    patch: int
    grid: int
    registers: int
    use_bias: bool
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        count, height, width, channels = images.shape
        rows, columns = -(-height // self.patch), -(-width // self.patch)
        padding = [(0, 0), (0, -height % self.patch), (0, -width % self.patch), (0, 0)]
        x = jnp.pad(images.astype(self.dtype), padding)
        x = x.reshape(count, rows, self.patch, columns, self.patch * channels).swapaxes(2, 3)
        x = x.reshape(count, rows * columns, self.patch**2 * channels)
        x = Dense(self.features, use_bias=self.use_bias, dtype=self.dtype, name="patches")(x)

        positions = self.param("positions", small_normal, (self.grid, self.grid, self.features))
        positions = jax.image.resize(positions, (rows, columns, self.features), "bicubic")
        x = x + positions.reshape(rows * columns, self.features)
        tokens = self.param("tokens", small_normal, (1 + self.registers, self.features))
        return jnp.concatenate([jnp.broadcast_to(tokens, (count, *tokens.shape)), x], axis=1)


class TransformerBlock(nn.Module):
    """Attention and then a two-layer perceptron, each added to the float32 tokens [N, T, F].

    With `outputs`, only that many of the first tokens are computed.
    """

    heads: int
    hidden: int
    layer_scale: bool
    quick_gelu: bool
    epsilon: float
    drop_path: float
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, outputs: int | None = None) -> jax.Array:
        features = x.shape[-1]
        norm = partial(LayerNorm, self.epsilon, self.dtype)
        dense = partial(Dense, kernel_init=small_normal, dtype=self.dtype)

        def add(x: jax.Array, branch: jax.Array, scale_name: str) -> jax.Array:
            if self.layer_scale:
                branch *= self.param(scale_name, nn.initializers.constant(0.1), (features,))
            return x + stochastic_depth(branch, self.drop_path, train)

        y = dense(3 * features, name="qkv")(norm(name="norm1")(x))
        queries, keys, values = jnp.split(y, 3, axis=-1)  # Slices would have a slower gradient.
        y = attend(queries[:, :outputs], keys, values, self.heads)
        x = add(x[:, :outputs], dense(features, name="projection")(y), "scale1")

        activation = quick_gelu if self.quick_gelu else gelu
        y = dense(self.hidden, activation=activation, name="expand")(norm(name="norm2")(x))
        return add(x, dense(features, name="contract")(y), "scale2")


class ViT(Network):
    """Takes images of any size. Sides are padded with zeros to a multiple of the patch.

    Attributes:
        patch: The side of the square of pixels that becomes one token.
        grid: The side, in patches, of the learnt table of positions. It is resized to the image.
        token_size, depth, heads, hidden: The features of a token, and the numbers of blocks, of
            attention heads and of hidden units in each perceptron.
        registers: Learnt tokens beside the class token, which the head does not read.
        layer_scale: Whether each branch ends in a learnt factor for each feature.
        pre_norm, quick_gelu: CLIP's LayerNorm before the first block, and its activation.
        epsilon: LayerNorm's.
        pool: The features are the class `token`, the `mean` of the patches, or `both`.
        drop_path: The last block's rate of stochastic depth.
    """

    patch: int = 4
    grid: int = 8
    token_size: int = 192
    depth: int = 6
    heads: int = 3
    hidden: int = 768
    registers: int = 0
    layer_scale: bool = False
    pre_norm: bool = False
    quick_gelu: bool = False
    epsilon: float = 1e-6
    pool: str = "token"
    drop_path: float = 0.0

    def __post_init__(self) -> None:
        if self.pool not in POOLS:
            raise UserError(f"model.pool is {self.pool!r}. Choose from {', '.join(POOLS)}.")
        if self.token_size % self.heads:
            raise UserError(f"model.heads={self.heads} must divide the {self.token_size} features.")
        super().__post_init__()

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 1)
        x = Embedding(
            self.token_size,
            self.patch,
            self.grid,
            self.registers,
            use_bias=not self.pre_norm,
            dtype=self.dtype,
            name="embedding",
        )(images)
        if self.pre_norm:
            x = LayerNorm(self.epsilon, name="first_norm")(x)
        for index, rate in enumerate(rising_rates(self.drop_path, self.depth)):
            token_only = self.pool == "token" and index == self.depth - 1
            x = TransformerBlock(
                self.heads,
                self.hidden,
                self.layer_scale,
                self.quick_gelu,
                self.epsilon,
                drop_path=rate,
                dtype=self.dtype,
                name=f"block{index}",
            )(x, train, outputs=1 if token_only else None)
        x = LayerNorm(self.epsilon, name="norm")(x)
        if self.pool == "token":
            return x[:, 0]
        mean = x[:, 1 + self.registers :].mean(axis=1)
        return mean if self.pool == "mean" else jnp.concatenate([x[:, 0], mean], axis=-1)
