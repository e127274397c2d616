"""ConvNeXt (Liu et al., 2022) and its second version (Woo et al., 2023)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from cifar_jax.models.layers import Conv, Dense, LayerNorm
from cifar_jax.models.network import (
    Network,
    gelu,
    rising_rates,
    small_normal,
    stages,
    stochastic_depth,
)


class ResponseNorm(nn.Module):
    """Scales each channel of [N, H, W, C] by how strong it is beside the image's other channels."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = (
            self.param(name, nn.initializers.zeros, x.shape[-1:]) for name in ("scale", "bias")
        )
        energy = jnp.square(x.astype(jnp.float32)).sum(axis=(1, 2), keepdims=True)
        strength = jnp.sqrt(energy + 1e-24)  # At 0 the root has no gradient.
        share = strength / (strength.mean(axis=-1, keepdims=True) + 1e-6)
        return (x * (1 + scale * share) + bias).astype(x.dtype)


class ConvNeXtBlock(nn.Module):
    """A 7x7 convolution of each channel by itself, then a perceptron at each position."""

    response_norm: bool
    drop_path: float
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        features = x.shape[-1]
        shared: dict[str, Any] = {"kernel_init": small_normal, "dtype": self.dtype}
        y = Conv(features, (7, 7), feature_group_count=features, name="depthwise", **shared)(x)
        y = LayerNorm(dtype=self.dtype, name="norm")(y)
        y = Dense(4 * features, activation=gelu, name="expand", **shared)(y)
        if self.response_norm:
            y = ResponseNorm(name="response_norm")(y)
        y = Dense(features, name="contract", **shared)(y)
        if not self.response_norm:
            y *= self.param("scale", nn.initializers.constant(1e-6), (features,))
        return (x + stochastic_depth(y, self.drop_path, train)).astype(self.dtype)


class Downsample(nn.Module):
    """Joins each square of `side` pixels into one. LayerNorm comes first, except in the stem."""

    features: int
    side: int
    is_stem: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        window = (self.side, self.side)
        layer = partial(Conv, padding="VALID", kernel_init=small_normal, dtype=self.dtype)
        conv = layer(self.features, window, strides=window, name="conv")
        norm = LayerNorm(dtype=self.dtype, name="norm")
        return norm(conv(x)) if self.is_stem else conv(norm(x))


class ConvNeXt(Network):
    """Stages of blocks, and the normalised mean of the last map. The defaults are ConvNeXt-T's.

    Attributes:
        depths: The number of blocks in each stage. Each stage but the first halves the map.
        widths: The channels of each stage.
        patch: The side of the square of pixels that the stem joins.
        response_norm: Whether the blocks are those of the second version.
        drop_path: The last block's rate of stochastic depth.
    """

    depths: Sequence[int] = (3, 3, 9, 3)
    widths: Sequence[int] = (96, 192, 384, 768)
    patch: int = 4
    response_norm: bool = False
    drop_path: float = 0.0

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, self.patch * 2 ** (len(self.depths) - 1))
        x, rates = images, rising_rates(self.drop_path, sum(self.depths))
        for stage, (depth, features) in enumerate(stages(self.depths, self.widths)):
            side, name = (2, f"downsample{stage}") if stage else (self.patch, "stem")
            x = Downsample(features, side, is_stem=not stage, dtype=self.dtype, name=name)(x)
            for index in range(depth):
                name = f"block{stage}_{index}"
                x = ConvNeXtBlock(self.response_norm, next(rates), self.dtype, name=name)(x, train)
        return LayerNorm(name="norm")(x.mean(axis=(1, 2), dtype=jnp.float32))
