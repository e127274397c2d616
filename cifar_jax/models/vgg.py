"""The VGG-style net of piotder/nn_project."""

from functools import partial
from typing import Any

import jax
from flax import linen as nn

from cifar_jax.models.layers import Conv, Dense, Dropout, max_pool
from cifar_jax.models.network import ScalableNetwork, flatten

BLOCKS = (128, 256, 512)  # two 3x3 convolutions and a pool each
HIDDEN = (2048, 2048)
LEAK = 0.01


class VGG(ScalableNetwork):
    """Three blocks of two convolutions and a pool, then two wide dense layers.

    Attributes:
        dropout: The rate before each dense layer.
    """

    dropout: float = 0.5

    @nn.nowrap
    def head_options(self) -> dict[str, Any]:
        return {"kernel_init": nn.initializers.glorot_uniform()}

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 8)
        he_normal = nn.initializers.variance_scaling(2 / (1 + LEAK**2), "fan_in", "normal")
        orthogonal = nn.initializers.orthogonal()
        leaky = partial(nn.leaky_relu, negative_slope=LEAK)
        shared: dict[str, Any] = {"dtype": self.dtype, "activation": leaky}
        conv = partial(Conv, kernel_size=(3, 3), kernel_init=he_normal, **shared)
        x = images
        for features in map(self.scaled, BLOCKS):
            x = conv(features=features)(x)
            # A rising activation commutes with the pool, and after it has a quarter of the work.
            x = conv(features=features, pool=partial(max_pool, window=2))(x)
        x = flatten(x)
        for features in map(self.scaled, HIDDEN):
            x = Dropout(self.dropout, deterministic=not train)(x)
            x = Dense(features, kernel_init=orthogonal, **shared)(x)
        return Dropout(self.dropout, deterministic=not train)(x)
