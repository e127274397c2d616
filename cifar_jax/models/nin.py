"""Network in Network (Lin et al., 2013) as nagadomi/kaggle-cifar10-torch7 has it, for 24x24."""

from typing import Any

import jax
from flax import linen as nn

from cifar_jax.models.layers import Conv, Dropout, max_pool
from cifar_jax.models.network import ScalableNetwork, torch_bias, torch_uniform


class NetworkInNetwork(ScalableNetwork):
    """Three 5x5 convolutions, each followed by a 1x1 one; every position votes on the class.

    Attributes:
        dropout: The rate after the second pool. Half of it follows the first.
    """

    dropout: float = 0.5

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """A map [N, h, w, F], since the head is applied at every position."""
        self.require_size(images, 5)

        def conv(x: jax.Array, features: int, *, kernel: int, padding: int = 0) -> jax.Array:
            return Conv(
                self.scaled(features),
                (kernel, kernel),
                padding=padding,
                kernel_init=torch_uniform,
                bias_init=torch_bias(kernel * kernel * x.shape[-1]),
                dtype=self.dtype,
                activation=nn.relu,
            )(x)

        x = conv(images, 128, kernel=5, padding=3)
        x = conv(x, 96, kernel=1)
        x = Dropout(self.dropout / 2, deterministic=not train)(max_pool(x, 3))

        x = conv(x, 192, kernel=5, padding=2)
        x = conv(x, 256, kernel=1)
        x = Dropout(self.dropout, deterministic=not train)(max_pool(x, 3))

        x = conv(x, 256, kernel=5, padding=2)
        return conv(x, 1024, kernel=1)

    def classify(self, features: jax.Array) -> jax.Array:
        # The original sums its 5x5 votes. Scaling the mean keeps that range at any input size.
        return 25 * nn.relu(self.head(features)).mean(axis=(1, 2))

    @nn.nowrap
    def head_options(self) -> dict[str, Any]:
        # Positive weights keep every class alive under the ReLU that follows.
        return {
            "kernel_init": lambda *args: abs(torch_uniform(*args)),
            "bias_init": lambda *args: abs(torch_bias(self.scaled(1024))(*args)),
        }
