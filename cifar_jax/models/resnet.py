"""ResNet-18 (He et al., 2015) and wide ResNets (Zagoruyko and Komodakis, 2016) for small images."""

import jax
from flax import linen as nn

from cifar_jax.errors import UserError
from cifar_jax.models.layers import Conv, Dropout
from cifar_jax.models.network import Network, he_normal_fan_out, torch_uniform

# The features of each stage, and the stride of its first block.
RESNET18_STAGES = ((64, 1), (128, 2), (256, 2), (512, 2))
WIDE_STAGES = ((160, 1), (320, 2), (640, 2))


def _conv(x: jax.Array, features: int, *, kernel: int = 3, stride: int = 1) -> jax.Array:
    # "SAME" would pad a strided convolution on one side only.
    return Conv(
        features,
        (kernel, kernel),
        strides=stride,
        padding=kernel // 2,
        use_bias=False,
        kernel_init=he_normal_fan_out,
        dtype=x.dtype,
    )(x)


class ResNet18(Network):
    """Four stages of two basic blocks, after a 3x3 stem that keeps the resolution."""

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 1)

        def block(x: jax.Array, features: int, stride: int) -> jax.Array:
            y = nn.relu(self.normalise(_conv(x, features, stride=stride), train))
            y = self.normalise(_conv(y, features), train)
            if stride > 1:
                x = self.normalise(_conv(x, features, kernel=1, stride=stride), train)
            return nn.relu(x + y)

        x = nn.relu(self.normalise(_conv(images.astype(self.dtype), self.scaled(64)), train))
        for features, stride in RESNET18_STAGES:
            x = block(x, self.scaled(features), stride)
            x = block(x, self.scaled(features), 1)
        return self.classify(x.mean(axis=(1, 2)), kernel_init=torch_uniform)


class WideResNet(Network):
    """Three stages of pre-activation blocks. WRN-d-k is `depth=d, width=k / 10`.

    Attributes:
        depth: 6n + 4, for n blocks a stage.
        dropout: The rate between the two convolutions of a block.
    """

    depth: int = 28
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.depth < 10 or self.depth % 6 != 4:
            raise UserError(f"model.depth must be 10, 16, 22, 28, ... (6n + 4), not {self.depth}.")
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 1)

        def block(x: jax.Array, features: int, stride: int) -> jax.Array:
            y = nn.relu(self.normalise(x, train))
            if stride > 1 or x.shape[-1] != features:
                x = _conv(y, features, kernel=1, stride=stride)
            y = nn.relu(self.normalise(_conv(y, features, stride=stride), train))
            y = Dropout(self.dropout, deterministic=not train)(y)
            return x + _conv(y, features)

        x = _conv(images.astype(self.dtype), 16)  # the stem is the same at every width
        for features, stride in WIDE_STAGES:
            for index in range((self.depth - 4) // 6):
                x = block(x, self.scaled(features), stride if index == 0 else 1)
        x = nn.relu(self.normalise(x, train))
        return self.classify(x.mean(axis=(1, 2)), kernel_init=torch_uniform)
