"""The VGG-style net of piotder/nn_project: 25,572,490 parameters at 32 pixels and 10 classes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cifar_jax.models.layers import Conv, Dense, Dropout, max_pool

LEAK = 0.01


class VGG(nn.Module):
    """Three blocks of two convolutions and a pool, then two wide dense layers.

    Attributes:
        width: channels of the first block. Each block doubles them; dense layers have 16 times.
        dropout: the rate before each dense layer.
    """

    num_classes: int
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    width: int = 128
    dropout: float = 0.5

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        """Maps images [N, H, W, 3] to float32 logits [N, num_classes]."""
        he_normal = nn.initializers.variance_scaling(2 / (1 + LEAK**2), "fan_in", "normal")
        for width in (self.width, 2 * self.width, 4 * self.width):
            x = Conv(width, (3, 3), kernel_init=he_normal, dtype=self.dtype)(x)
            x = nn.leaky_relu(x, LEAK)
            x = Conv(width, (3, 3), kernel_init=he_normal, dtype=self.dtype)(x)
            # A rising activation commutes with the pool, and after it has a quarter of the work.
            x = nn.leaky_relu(max_pool(x, 2), LEAK)

        x = x.reshape(x.shape[0], -1)
        for _ in range(2):
            x = Dropout(self.dropout, deterministic=not train)(x)
            x = Dense(16 * self.width, kernel_init=nn.initializers.orthogonal(), dtype=self.dtype)(
                x
            )
            x = nn.leaky_relu(x, LEAK)
        x = Dropout(self.dropout, deterministic=not train)(x)
        glorot = nn.initializers.glorot_uniform()
        return Dense(self.num_classes, kernel_init=glorot, dtype=jnp.float32, name="head")(x)
