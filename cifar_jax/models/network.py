"""What the model families share: their fields, their last layer and their initialisers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn.initializers import Initializer, variance_scaling

from cifar_jax.errors import UserError
from cifar_jax.models.layers import BatchNorm, Dense

# Flax's own He normal is truncated; these are not, like the papers'.
he_normal = variance_scaling(2.0, "fan_in", "normal")
he_normal_fan_out = variance_scaling(2.0, "fan_out", "normal")
torch_uniform = variance_scaling(1 / 3, "fan_in", "uniform")  # within ±1/sqrt(fan_in)


def torch_bias(fan_in: int) -> Initializer:
    """Uniform within ±1/sqrt(fan_in), which a bias cannot tell from its own shape."""

    def init(key: jax.Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Any:
        return jax.random.uniform(key, shape, dtype, -1, 1) / fan_in**0.5

    return init


def flatten(maps: jax.Array) -> jax.Array:
    """[N, H, W, C] to [N, H * W * C]."""
    return jax.lax.collapse(maps, 1)


class Network(nn.Module):
    """Called as `model(images, train=...)`: floats [N, H, W, 3] in, float32 logits [N, C] out.

    Attributes:
        num_classes: C.
        dtype: What the layers compute in. Parameters stay float32.
        axis_name: The mapped axis, if any, over which BatchNorm takes its batch statistics.
        width: Multiplies the size of every hidden layer.
    """

    num_classes: int
    dtype: Any = jnp.float32
    axis_name: str | None = None
    width: float = 1.0

    @nn.nowrap
    def scaled(self, features: int) -> int:
        return max(1, round(features * self.width))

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
        self, x: jax.Array, train: bool, *, momentum: float = 0.9, epsilon: float = 1e-5
    ) -> jax.Array:
        """A new BatchNorm layer, applied. The defaults are PyTorch's."""
        return BatchNorm(
            use_running_average=not train,
            momentum=momentum,
            epsilon=epsilon,
            dtype=self.dtype,
            axis_name=self.axis_name,
        )(x)

    @nn.nowrap
    def classify(self, features: jax.Array, **initialisers: Any) -> jax.Array:
        """The last layer. It is small, and rounded logits would tie, so it is always float32."""
        return Dense(self.num_classes, dtype=jnp.float32, name="head", **initialisers)(features)
