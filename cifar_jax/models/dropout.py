"""Dropout whose mask costs a few instructions an element."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from cifar_jax.models.normalization import is_calibrating

_MULTIPLIERS = (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35)  # The golden ratio's, and MurmurHash3's two.


class Dropout(nn.Dropout):
    """`nn.Dropout` with cheaper random bits. A key gives the same mask on every platform.

    On a CPU, drawing a mask with JAX's own generator takes longer than the convolution before it.
    """

    @nn.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        if deterministic or self.rate == 0 or is_calibrating():
            return inputs
        if self.rate == 1:
            return jnp.zeros_like(inputs)
        shared = {axis % inputs.ndim for axis in self.broadcast_dims}
        shape = tuple(1 if axis in shared else size for axis, size in enumerate(inputs.shape))
        key = self.make_rng(self.rng_collection) if rng is None else rng
        keep = hashed_bits(key, shape) >= jnp.uint32(self.rate * 2**32)
        scaled = inputs * jnp.float32(1 / (1 - self.rate))  # bfloat16 would round the factor.
        return jnp.where(keep, scaled, 0).astype(inputs.dtype)


def hashed_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform uint32: each element's index, hashed with three words drawn from `key`."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    # Each round spreads low bits upwards by multiplying and high bits downwards by shifting.
    for word, odd in zip(jax.random.bits(key, (3,), jnp.uint32), _MULTIPLIERS, strict=True):
        bits = (bits + word) * jnp.uint32(odd)
        bits ^= bits >> 16
    return bits
