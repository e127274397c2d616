"""What the model families share: their fields, their head, some layers and initialisers."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn.initializers import Initializer, variance_scaling

from cifar_jax.errors import UserError
from cifar_jax.models.layers import Activation, BatchNorm, Dense, Dropout

# Flax's own He normal is truncated; these are not, like the papers'.
he_normal = variance_scaling(2.0, "fan_in", "normal")
he_normal_fan_out = variance_scaling(2.0, "fan_out", "normal")
torch_uniform = variance_scaling(1 / 3, "fan_in", "uniform")  # within ±1/sqrt(fan_in)
small_normal = jax.nn.initializers.truncated_normal(0.02)


def torch_bias(fan_in: int) -> Initializer:
    """Uniform within ±1/sqrt(fan_in), which a bias cannot tell from its own shape."""

    def init(key: jax.Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Any:
        return jax.random.uniform(key, shape, dtype, -1, 1) / fan_in**0.5

    return init


def flatten(maps: jax.Array) -> jax.Array:
    """[N, H, W, C] to [N, H * W * C]."""
    return jax.lax.collapse(maps, 1)


def stochastic_depth(branch: jax.Array, rate: float, train: bool) -> jax.Array:
    """Drops a residual branch [N, ...] for whole images at a time (Huang et al., 2016)."""
    if not (rate and train):
        return branch
    return Dropout(rate, broadcast_dims=range(1, branch.ndim), deterministic=False)(branch)


def rising_rates(last: float, blocks: int) -> Iterator[float]:
    """Each block's rate of stochastic depth, from 0 in the first to `last`."""
    return (last * block / max(blocks - 1, 1) for block in range(blocks))


def stages(depths: Sequence[int], widths: Sequence[int]) -> list[tuple[int, int]]:
    """Each stage's number of blocks and of channels."""
    if len(depths) != len(widths):
        raise UserError(
            f"model.depths={depths} and model.widths={widths} need one number for each stage."
        )
    return list(zip(depths, widths, strict=True))


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `nn.gelu` is either an approximation, or takes the slower `erfc`."""
    wide = x.astype(jnp.float32)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


class Network(nn.Module):
    """Called as `model(images, train=...)`: floats [N, H, W, 3] in, float32 logits [N, C] out.

    A subclass defines `features`. The dense layer `head` turns those into logits.

    Attributes:
        num_classes: C. With 0 there is no head, and the model gives its features.
        dtype: What the layers compute in. Parameters stay float32.
        axis_name: The mapped axis, if any, over which BatchNorm takes its batch statistics.
    """

    num_classes: int
    dtype: Any = jnp.float32
    axis_name: str | None = None

    def setup(self) -> None:
        # The head is small, and rounded logits would tie, so it is always float32.
        self.head = Dense(self.num_classes, dtype=jnp.float32, **self.head_options())

    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        return self.classify(self.features(images, train=train))

    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """The head's input, [N, F]."""
        raise NotImplementedError

    def classify(self, features: jax.Array) -> jax.Array:
        """The logits, from what `features` gave."""
        return self.head(features) if self.num_classes else features.astype(jnp.float32)

    @nn.nowrap
    def head_options(self) -> dict[str, Any]:
        """The fields of the head's `Dense`, such as its initialisers."""
        return {"kernel_init": torch_uniform}

    @nn.nowrap
    def require_size(self, images: jax.Array, least: int) -> None:
        """Refuses images that the pools and unpadded convolutions would shrink to nothing."""
        name = type(self).__name__
        if images.ndim != 4:
            raise UserError(f"{name} takes a batch [N, height, width, 3], not {images.shape}.")
        height, width = images.shape[1:3]
        if min(height, width) < least:
            raise UserError(
                f"The model {name} needs images of at least {least}x{least}, not {height}x{width}. "
                "Raise data.image_size (and augment.crop, if set), or choose another model."
            )

    @nn.nowrap
    def normalise(
        self,
        x: jax.Array,
        train: bool,
        *,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        name: str | None = None,
        activation: Activation | None = None,
    ) -> jax.Array:
        """A new BatchNorm layer, applied. The defaults are PyTorch's."""
        return BatchNorm(
            use_running_average=not train,
            momentum=momentum,
            epsilon=epsilon,
            dtype=self.dtype,
            axis_name=self.axis_name,
            name=name,
        )(x, activation=activation)


class ScalableNetwork(Network):
    """A network whose `width` multiplies the size of every hidden layer."""

    width: float = 1.0

    @nn.nowrap
    def scaled(self, features: int) -> int:
        return max(1, round(features * self.width))
