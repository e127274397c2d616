"""The very deep net of nagadomi/kaggle-cifar10-torch7, made for 24x24 crops."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn.initializers import variance_scaling

from cifar_jax.models.layers import Conv, Dense, Dropout, max_pool
from cifar_jax.models.network import ScalableNetwork, flatten

STAGES = (  # 3x3 convolutions; a pool and dropout end each stage
    (64, 64),
    (128, 128),
    (256, 256, 256, 256),
)
HIDDEN = (1024, 1024)

lecun_normal = variance_scaling(1.0, "fan_in", "normal")


class VeryDeep(ScalableNetwork):
    """Eight convolutions and two hidden dense layers.

    Attributes:
        dropout: The rate after the dense layers. Half of it follows each pool.
    """

    dropout: float = 0.5

    @nn.nowrap
    def head_options(self) -> dict[str, Any]:
        # Small logits at first: the squared error has no gradient where the softmax is sure.
        return {"kernel_init": variance_scaling(0.1, "fan_in", "normal")}

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 8)
        x = images
        for stage in STAGES:
            for features in map(self.scaled, stage):
                init = lecun_normal if x is images else near_identity
                x = Conv(features, (3, 3), kernel_init=init, dtype=self.dtype, activation=nn.relu)(
                    x
                )
            x = Dropout(self.dropout / 2, deterministic=not train)(max_pool(x, 2))
        x = flatten(x)
        for features in map(self.scaled, HIDDEN):
            x = Dense(features, kernel_init=lecun_normal, dtype=self.dtype, activation=nn.relu)(x)
            x = Dropout(self.dropout, deterministic=not train)(x)
        return x


def near_identity(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
    """A 3x3 kernel whose filters each pass one input channel through, plus a little noise.

    From random weights alone, so deep a net without BatchNorm idles at chance for a long time.
    """
    inputs, outputs = shape[2:]
    passes = jnp.arange(inputs)[:, None] == jnp.arange(outputs) % inputs
    return (0.3 * lecun_normal(key, shape, dtype)).at[1, 1].add(passes)
