"""The seven nets of jonhoo/periscope, made for 117x117 crops of MiniPlaces.

In all of them the activation comes before BatchNorm. Comments give the maps' side at 117.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn.initializers import Initializer, glorot_uniform, he_uniform

from cifar_jax.models.layers import Conv, Dense, Dropout, channelwise, max_pool
from cifar_jax.models.network import ScalableNetwork, flatten

GLOROT = glorot_uniform()
HE = he_uniform()


class PReLU(nn.Module):
    """A leaky ReLU that learns one slope for each channel."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        slope = self.param("slope", nn.initializers.constant(0.25), x.shape[-1:], jnp.float32)
        return channelwise(lambda x, slope: jnp.where(x >= 0, x, x * slope), x, slope)


class _Periscope(ScalableNetwork):
    """The layers that the nets below are tables of: PReLU and He's initialiser."""

    @nn.nowrap
    def activate(self, x: jax.Array) -> jax.Array:
        return PReLU()(x)

    @nn.nowrap
    def initialiser(self) -> Initializer:
        return HE

    @nn.nowrap
    def head_options(self) -> dict[str, Any]:
        return {"kernel_init": GLOROT}

    @nn.nowrap
    def norm(self, x: jax.Array, train: bool) -> jax.Array:
        return self.normalise(x, train, epsilon=1e-4)  # Lasagne's

    @nn.nowrap
    def conv(
        self,
        x: jax.Array,
        features: int,
        kernel: int,
        *,
        train: bool,
        stride: int = 1,
        padding: str = "VALID",
        init: Initializer | None = None,
        dropout: float = 0.0,
    ) -> jax.Array:
        """Convolution, activation, dropout if any, BatchNorm."""
        x = Conv(
            self.scaled(features),
            (kernel, kernel),
            strides=stride,
            padding=padding,
            kernel_init=init or self.initialiser(),
            dtype=self.dtype,
        )(x)
        x = self.activate(x)
        if dropout:
            x = Dropout(dropout, deterministic=not train)(x)
        return self.norm(x, train)

    @nn.nowrap
    def dense(self, x: jax.Array, features: int) -> jax.Array:
        layer = Dense(self.scaled(features), kernel_init=self.initialiser(), dtype=self.dtype)
        return self.activate(layer(flatten(x)))

    @nn.nowrap
    def maxout(self, x: jax.Array, pairs: int, *, dropout: float, train: bool) -> jax.Array:
        """A linear layer and dropout, then the larger of each pair of units."""
        x = Dense(2 * self.scaled(pairs), kernel_init=GLOROT, dtype=self.dtype)(flatten(x))
        x = Dropout(dropout, deterministic=not train)(x)
        return jnp.maximum(x[:, 0::2], x[:, 1::2])

    @nn.nowrap
    def deep_trunk(self, x: jax.Array, train: bool, last: Initializer | None = None) -> jax.Array:
        self.require_size(x, 85)
        conv = partial(self.conv, train=train)
        x = max_pool(conv(x, 64, 7), 3)  # 55
        x = max_pool(conv(x, 112, 5, padding="SAME"), 3)  # 27
        x = max_pool(conv(x, 192, 3, padding="SAME"), 3)  # 13
        x = max_pool(conv(x, 320, 3), 3)  # 5
        return conv(x, 512, 3, init=last)  # 3

    @nn.nowrap
    def slim_trunk(self, x: jax.Array, train: bool, dropout: float = 0.0) -> jax.Array:
        self.require_size(x, 77)
        conv = partial(self.conv, train=train)
        x = max_pool(conv(x, 64, 5, stride=2), 5)  # 27
        x = max_pool(conv(x, 96, 5, padding="SAME"), 5)  # 12
        x = max_pool(conv(x, 128, 3, padding="SAME"), 3)  # 5
        return max_pool(conv(x, 128, 3, padding="SAME", dropout=dropout), 3)  # 2


class _Rectified(_Periscope):
    """The two early nets: Glorot's initialiser, and a ReLU both before and after BatchNorm."""

    @nn.nowrap
    def activate(self, x: jax.Array) -> jax.Array:
        return nn.relu(x)

    @nn.nowrap
    def initialiser(self) -> Initializer:
        return GLOROT

    @nn.nowrap
    def norm(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.relu(super().norm(x, train))


class Base(_Rectified):
    """Three convolutions and a hidden dense layer."""

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 36)
        conv = partial(self.conv, train=train)
        x = max_pool(conv(images, 64, 8, stride=2), 3)  # 27
        x = max_pool(conv(x, 96, 5, padding="SAME"), 3)  # 13
        x = max_pool(conv(x, 128, 3, padding="SAME"), 3)  # 6
        return self.norm(self.dense(x, 512), train)


class Smarter(_Periscope):
    """Five convolutions and a hidden dense layer with dropout."""

    dropout: float = 0.5

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        x = self.dense(self.deep_trunk(images, train), 512)
        return Dropout(self.dropout, deterministic=not train)(x)


class Deeper(_Rectified, Smarter):
    """`Smarter`'s table with ReLU."""


class Choosy(_Periscope):
    """`Smarter`'s convolutions, then maxout."""

    dropout: float = 0.5

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        x = self.deep_trunk(images, train, last=GLOROT)
        return self.maxout(x, 256, dropout=self.dropout, train=train)


class Slim(_Periscope):
    """Four narrow convolutions and a hidden dense layer."""

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        return self.norm(self.dense(self.slim_trunk(images, train), 512), train)


class ChoosySlim(_Periscope):
    """`Slim`'s convolutions with dropout in the last, then maxout."""

    dropout: float = 0.5

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        x = self.slim_trunk(images, train, self.dropout)
        return self.maxout(x, 256, dropout=self.dropout, train=train)


class Gooey(_Periscope):
    """Inception-like: each gadget adds convolved channels to its pooled input."""

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 117)
        conv = partial(self.conv, train=train)

        def gadget(x: jax.Array, features: int, stride: int = 1) -> jax.Array:
            added = conv(conv(x, features // 2, 1), features, 3, stride=stride)
            return jnp.concatenate([added, max_pool(x, 3, stride=stride)], axis=-1)

        x = conv(images, 32, 3)  # 115
        x = conv(x, 32, 3)  # 113
        x = max_pool(conv(x, 40, 3), 3)  # 55
        x = conv(x, 96, 3, stride=2)  # 27
        x = gadget(x, 128, stride=2)  # 13
        x = conv(x, 192, 3)  # 11
        x = gadget(x, 224, stride=2)  # 5
        x = gadget(x, 256)  # 3
        x = gadget(x, 512)  # 1
        return flatten(x)
