"""The very deep net of nagadomi/kaggle-cifar10-torch7, made for 24x24 crops."""

from typing import Any

import jax
from flax import linen as nn

from cifar_jax.models.classifier import Classifier, flatten, he_normal
from cifar_jax.models.layers import Conv, Dense, Dropout, max_pool

STAGES = (  # 3x3 convolutions; a pool and dropout end each stage
    (64, 64),
    (128, 128),
    (256, 256, 256, 256),
)
HIDDEN = (1024, 1024)


class VeryDeep(Classifier):
    """Eight convolutions and two hidden dense layers.

    Attributes:
        dropout: The rate after the dense layers. Half of it follows each pool.
    """

    dropout: float = 0.5

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 8)
        # The source's smaller weights leave the net at chance for its first thousands of steps.
        layer: dict[str, Any] = {"kernel_init": he_normal, "dtype": self.dtype}
        x = images
        for stage in STAGES:
            for features in map(self.scaled, stage):
                x = nn.relu(Conv(features, (3, 3), **layer)(x))
            x = Dropout(self.dropout / 2, deterministic=not train)(max_pool(x, 2))
        x = flatten(x)
        for features in map(self.scaled, HIDDEN):
            x = Dropout(self.dropout, deterministic=not train)(nn.relu(Dense(features, **layer)(x)))
        # Small logits at first: the squared error has no gradient where the softmax is sure.
        return self.classify(x, kernel_init=nn.initializers.normal(1e-3))
