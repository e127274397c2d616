"""The very deep net of nagadomi/kaggle-cifar10-torch7, made for 24x24 crops."""

import jax
from flax import linen as nn

from cifar_jax.models.classifier import Classifier, flatten, torch_bias, torch_uniform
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
        x = images
        for stage in STAGES:
            for features in stage:
                x = Conv(
                    self.scaled(features),
                    (3, 3),
                    kernel_init=torch_uniform,
                    bias_init=torch_bias(9 * x.shape[-1]),
                    dtype=self.dtype,
                )(x)
                x = nn.relu(x)
            x = Dropout(self.dropout / 2, deterministic=not train)(max_pool(x, 2))
        x = flatten(x)
        for features in HIDDEN:
            x = Dense(
                self.scaled(features),
                kernel_init=torch_uniform,
                bias_init=torch_bias(x.shape[-1]),
                dtype=self.dtype,
            )(x)
            x = Dropout(self.dropout, deterministic=not train)(nn.relu(x))
        return self.classify(x, kernel_init=torch_uniform, bias_init=torch_bias(x.shape[-1]))
