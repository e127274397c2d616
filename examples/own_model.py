"""Your own model, trained by launch.py. From the repository's root:

python launch.py --config=digits --config.model.name=examples.own_model:TwoLayer
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class TwoLayer(nn.Module):
    # Every model has these three fields.
    num_classes: int
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    # Any others are options: --config.model.channels=64
    channels: int = 32

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        x = nn.Conv(self.channels, (3, 3), dtype=self.dtype)(x)
        x = nn.BatchNorm(not train, dtype=self.dtype, axis_name=self.axis_name)(x)
        x = nn.avg_pool(nn.relu(x), (2, 2), (2, 2)).reshape(len(x), -1)
        x = nn.Dropout(0.1, deterministic=not train)(x)
        return nn.Dense(self.num_classes)(x)
