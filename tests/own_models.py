"""Models as a user would write them, from plain Flax layers."""

import flax.linen as nn
import jax.numpy as jnp


class Plain(nn.Module):
    """Smooth, so that rounding differences stay small."""

    num_classes: int
    dtype: jnp.dtype = jnp.float32
    axis_name: str | None = None
    batch_norm: bool = True

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Dense(16, use_bias=False, dtype=self.dtype)(x.reshape(len(x), -1))
        if self.batch_norm:
            x = nn.BatchNorm(not train, dtype=self.dtype, axis_name=self.axis_name)(x)
        return nn.Dense(self.num_classes, dtype=self.dtype)(nn.tanh(x))


class MaskRecorder(nn.Module):
    """Keeps every device's dropout mask of the last step."""

    num_classes: int
    dtype: jnp.dtype = jnp.float32
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, *, train):
        import jax

        masks = self.variable("batch_stats", "masks", jnp.zeros, (2, 64))
        if train:
            mask = nn.Dropout(0.5, deterministic=False)(jnp.ones(64))
            masks.value = jax.lax.all_gather(mask, self.axis_name)
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1))
