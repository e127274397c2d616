"""ResNets (He et al., 2015), made of blocks that can be swapped."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from cifar_jax.errors import UserError
from cifar_jax.models.layers import Activation, BatchNorm, Conv, channelwise, max_pool
from cifar_jax.models.network import (
    ScalableNetwork,
    he_normal_fan_out,
    rising_rates,
    stages,
    stochastic_depth,
)


def conv(
    x: jax.Array,
    features: int,
    *,
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    name: str | None = None,
) -> jax.Array:
    """A new convolution without a bias, applied in the type of `x`."""
    return Conv(
        features,
        (kernel, kernel),
        strides=stride,
        padding=kernel // 2,  # "SAME" would pad a strided convolution on one side only.
        feature_group_count=groups,
        use_bias=False,
        kernel_init=he_normal_fan_out,
        dtype=x.dtype,
        name=name,
    )(x)


class Part(nn.Module):
    """A piece of a ResNet, whose BatchNorm takes its statistics over `axis_name`."""

    axis_name: str | None = None

    @nn.nowrap
    def norm(
        self,
        x: jax.Array,
        train: bool,
        *,
        name: str | None = None,
        activation: Activation | None = None,
    ) -> jax.Array:
        """A new BatchNorm layer with PyTorch's constants, applied."""
        return BatchNorm(
            not train, momentum=0.9, dtype=x.dtype, axis_name=self.axis_name, name=name
        )(x, activation=activation)


class Block(Part):
    """`relu(shortcut(x) + branch(x))` on maps [N, H, W, C]. A subclass defines `branch`.

    Attributes:
        features: The stage's channels. A branch may give more, and the shortcut follows it.
        stride: 2 in a block that halves the map, or else 1.
        drop_path: How often training skips the branch.
        pool_shortcut: Whether the shortcut halves the map by averaging, not by skipping pixels.
        groups, inner_width: A bottleneck's 3x3 convolution has `groups` groups, and
            `inner_width * features` channels.
    """

    features: int = 64
    stride: int = 1
    drop_path: float = 0.0
    pool_shortcut: bool = False
    groups: int = 1
    inner_width: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = self.branch(x, train).astype(x.dtype)
        wanted = (x.shape[0], *(-(-side // self.stride) for side in x.shape[1:3]))
        if y.shape[:-1] != wanted:
            raise UserError(
                f"{type(self).__name__}.branch gave shape {y.shape} from {x.shape} at stride "
                f"{self.stride}. It must give a map of shape {wanted} with any number of channels."
            )
        shortcut = self.shortcut(x, y.shape[-1], train)
        y = stochastic_depth(y, self.drop_path, train)
        return channelwise(lambda y, shortcut: nn.relu(y + shortcut), y, shortcut)

    def branch(self, x: jax.Array, train: bool) -> jax.Array:
        raise UserError(f"Give the block {type(self).__name__} a method branch(self, x, train).")

    def shortcut(self, x: jax.Array, features: int, train: bool) -> jax.Array:
        """`x` itself, or a 1x1 convolution of it where the branch changes the shape."""
        if self.stride == 1 and x.shape[-1] == features:
            return x
        if self.pool_shortcut and self.stride > 1:
            x = _halve_by_averaging(x)
        stride = 1 if self.pool_shortcut else self.stride
        x = conv(x, features, kernel=1, stride=stride, name="shortcut_conv")
        return self.norm(x, train, name="shortcut_norm")


class BasicBlock(Block):
    """Two 3x3 convolutions."""

    def branch(self, x: jax.Array, train: bool) -> jax.Array:
        x = conv(x, self.features, stride=self.stride, name="conv1")
        x = self.norm(x, train, name="norm1", activation=nn.relu)
        return self.norm(conv(x, self.features, name="conv2"), train, name="norm2")


class Bottleneck(Block):
    """A 3x3 convolution between two 1x1 ones, of which the last widens the map four times."""

    def branch(self, x: jax.Array, train: bool) -> jax.Array:
        inner = round(self.features * self.inner_width)
        x = conv(x, inner, kernel=1, name="conv1")
        x = self.norm(x, train, name="norm1", activation=nn.relu)
        x = conv(x, inner, stride=self.stride, groups=self.groups, name="conv2")
        x = self.norm(x, train, name="norm2", activation=nn.relu)
        return self.norm(conv(x, 4 * self.features, kernel=1, name="conv3"), train, name="norm3")


BLOCKS = {"basic": BasicBlock, "bottleneck": Bottleneck}


class Stem(Part):
    """One 3x3 convolution for each of `widths`. For `large` images, it quarters the map's side."""

    widths: Sequence[int] = (64,)
    large: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        kernel = 7 if self.large and len(self.widths) == 1 else 3
        for number, features in enumerate(self.widths, 1):
            stride = 2 if self.large and number == 1 else 1
            x = conv(x, features, kernel=kernel, stride=stride, name=f"conv{number}")
            x = self.norm(x, train, name=f"norm{number}", activation=nn.relu)
        return max_pool(x, 3, padding=1) if self.large else x


class ResNet(ScalableNetwork):
    """A stem, stages of blocks, and the mean of the last map. The defaults are ResNet-18's.

    Attributes:
        block: A subclass of `Block`.
        depths: The number of blocks in each stage. Each stage but the first halves the map.
        widths: The channels of each stage.
        stem_widths: The channels of each convolution in the stem.
        large_stem: Whether the stem is ImageNet's, rather than one that keeps the resolution.
        drop_path: The last block's rate of stochastic depth.
        pool_shortcut, groups, inner_width: See `Block`.
    """

    block: type[Block] = BasicBlock
    depths: Sequence[int] = (2, 2, 2, 2)
    widths: Sequence[int] = (64, 128, 256, 512)
    stem_widths: Sequence[int] = (64,)
    large_stem: bool = False
    drop_path: float = 0.0
    pool_shortcut: bool = False
    groups: int = 1
    inner_width: float = 1.0

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        self.require_size(images, 1)
        stem_widths = tuple(map(self.scaled, self.stem_widths))
        stem = Stem(self.axis_name, stem_widths, self.large_stem, name="stem")
        x = stem(images.astype(self.dtype), train)
        rates = rising_rates(self.drop_path, sum(self.depths))
        for stage, (depth, features) in enumerate(stages(self.depths, self.widths)):
            for index in range(depth):
                x = self.block(
                    axis_name=self.axis_name,
                    features=self.scaled(features),
                    stride=2 if stage > 0 and index == 0 else 1,
                    drop_path=next(rates),
                    pool_shortcut=self.pool_shortcut,
                    groups=self.groups,
                    inner_width=self.inner_width,
                    name=f"block{stage}_{index}",
                )(x, train)
        return x.mean(axis=(1, 2))


class ResNet34(ResNet):
    depths: Sequence[int] = (3, 4, 6, 3)


class ResNet50(ResNet34):
    block: type[Block] = Bottleneck


def _halve_by_averaging(x: jax.Array) -> jax.Array:
    """The mean of each 2x2 window. An odd last row or column is averaged by itself."""
    count, height, width, channels = x.shape
    x = jnp.pad(x, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], mode="edge")
    return x.reshape(count, x.shape[1] // 2, 2, x.shape[2] // 2, 2, channels).mean(axis=(2, 4))
