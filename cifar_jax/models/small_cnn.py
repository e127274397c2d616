"""The three-layer net of OzlemMelda/CNN-without-Keras."""

from functools import partial
from typing import Any

import jax
from flax import linen as nn

from cifar_jax.models.layers import Conv, Dense, Dropout, max_pool
from cifar_jax.models.network import ScalableNetwork, flatten, he_normal


class SmallCNN(ScalableNetwork):
    """Three convolutions and two hidden dense layers. Pools round up, so any size fits.

    Attributes:
        batch_norm: Whether BatchNorm follows each convolution.
        residual: Whether the third block is an unpooled residual one.
        dropout: The rate after each hidden dense layer.
        kernel_size: The side of the convolutions' kernels.
    """

    batch_norm: bool = False
    residual: bool = False
    dropout: float = 0.0
    kernel_size: int = 3

    @nn.nowrap
    def head_options(self) -> dict[str, Any]:
        return {"kernel_init": he_normal}

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 1)
        pool = partial(max_pool, window=2, ceil=True)

        def block(x: jax.Array, features: int, pool: Any = pool) -> jax.Array:
            """ReLU and max pooling commute, and pooling first leaves a quarter of the work."""
            kernel = (self.kernel_size, self.kernel_size)
            conv = partial(
                Conv, self.scaled(features), kernel, kernel_init=he_normal, dtype=self.dtype
            )
            if not self.batch_norm:
                return conv(pool=pool, activation=nn.relu)(x)
            x = self.normalise(conv()(x), train, momentum=0.99, epsilon=1e-3)  # TensorFlow's
            return nn.relu(pool(x) if pool else x)

        x = block(block(images, 32), 64)
        x = nn.relu(x + block(x, 64, pool=None)) if self.residual else block(x, 128)
        x = flatten(x)
        for features in (1024, 512):
            x = nn.relu(Dense(self.scaled(features), kernel_init=he_normal, dtype=self.dtype)(x))
            x = Dropout(self.dropout, deterministic=not train)(x)
        return x


class SmallResidualCNN(SmallCNN):
    residual: bool = True
