"""Wide ResNets (Zagoruyko and Komodakis, 2016) for small images."""

import jax
from flax import linen as nn

from cifar_jax.errors import UserError
from cifar_jax.models.layers import Dropout
from cifar_jax.models.network import ScalableNetwork
from cifar_jax.models.resnet import Part, conv

STAGES = ((160, 1), (320, 2), (640, 2))  # features, and the stride of the first block
STEM_FEATURES = 16  # at every width


class WideBlock(Part):
    """Two 3x3 convolutions that each follow BatchNorm and a ReLU, with dropout between them."""

    features: int = 160
    stride: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = self.norm(x, train, name="norm1", activation=nn.relu)
        if self.stride > 1 or x.shape[-1] != self.features:
            x = conv(y, self.features, kernel=1, stride=self.stride, name="shortcut_conv")
        y = conv(y, self.features, stride=self.stride, name="conv1")
        y = self.norm(y, train, name="norm2", activation=nn.relu)
        y = Dropout(self.dropout, deterministic=not train)(y)
        return x + conv(y, self.features, name="conv2")


class WideResNet(ScalableNetwork):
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
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 1)
        x = conv(images.astype(self.dtype), STEM_FEATURES, name="stem")
        for stage, (features, stride) in enumerate(STAGES):
            for index in range((self.depth - 4) // 6):
                x = WideBlock(
                    axis_name=self.axis_name,
                    features=self.scaled(features),
                    stride=stride if index == 0 else 1,
                    dropout=self.dropout,
                    name=f"block{stage}_{index}",
                )(x, train)
        return self.normalise(x, train, name="norm", activation=nn.relu).mean(axis=(1, 2))
