"""The two VGG nets with BatchNorm of aisosalo/CIFAR-10."""

import jax
from flax import linen as nn

from cifar_jax.models.layers import Conv, Dense, Dropout, max_pool
from cifar_jax.models.network import ScalableNetwork, flatten, he_normal_fan_out, torch_uniform

BN_DROP_STAGES = (  # features, 3x3 convolutions, dropout between them; a pool ends each stage
    (64, 2, 0.3),
    (128, 2, 0.4),
    (256, 3, 0.4),
    (512, 3, 0.4),
    (512, 3, 0.4),
)
VGG19_STAGES = (  # features, 3x3 convolutions; pools lie between the stages
    (64, 2),
    (128, 2),
    (256, 4),
    (512, 4),
    (512, 4),
)


class VGGBNDrop(ScalableNetwork):
    """Zagoruyko's VGG-16 with BatchNorm and dropout. Pools round up, so any size fits.

    Attributes:
        dropout: The rate around the hidden dense layer. The other rates follow in proportion.
    """

    dropout: float = 0.5

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 1)

        def drop(x: jax.Array, rate: float) -> jax.Array:
            return Dropout(rate * self.dropout / 0.5, deterministic=not train)(x)

        x = images
        for features, depth, rate in BN_DROP_STAGES:
            for layer in range(depth):
                if layer > 0:
                    x = drop(x, rate)
                x = Conv(
                    self.scaled(features), (3, 3), kernel_init=he_normal_fan_out, dtype=self.dtype
                )(x)
                x = self.normalise(x, train, activation=nn.relu)
            x = max_pool(x, 2, ceil=True)
        x = drop(flatten(x), 0.5)
        x = Dense(self.scaled(512), kernel_init=torch_uniform, dtype=self.dtype)(x)
        return drop(self.normalise(x, train, activation=nn.relu), 0.5)


class VGG19BN(ScalableNetwork):
    """VGG-19's sixteen convolutions with BatchNorm, then a global mean."""

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 16)
        x = images
        for stage, (features, depth) in enumerate(VGG19_STAGES):
            if stage > 0:
                x = max_pool(x, 2)
            for _ in range(depth):
                x = Conv(
                    self.scaled(features),
                    (3, 3),
                    use_bias=False,
                    kernel_init=he_normal_fan_out,
                    dtype=self.dtype,
                )(x)
                x = self.normalise(x, train, epsilon=1e-3, activation=nn.relu)
        return x.mean(axis=(1, 2))
