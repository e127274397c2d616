"""LayerNorm's forward pass, with each row read from memory once."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from cifar_jax.ops.backend import Forms, stored
from cifar_jax.ops.code import Code
from cifar_jax.ops.kernel import Kernel, share
from cifar_jax.ops.machine import Machine
from cifar_jax.ops.values import Pointer, Value, Variable


@dataclasses.dataclass(frozen=True)
class RowNorm(Forms):
    """Standardises each row of `x` [..., C], then applies a `scale` and a `bias`, both [C]."""

    machine: Machine
    epsilon: float
    dtype: np.dtype  # of the result

    def plain(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> list[jax.Array]:
        x = x.astype(jnp.float32)
        mean = x.mean(-1, keepdims=True)
        variance = jnp.maximum(jnp.square(x).mean(-1, keepdims=True) - jnp.square(mean), 0)
        gain = jax.lax.rsqrt(variance + self.epsilon) * scale
        return [((x - mean) * gain + bias).astype(self.dtype)]

    def on_cpu(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> list[jax.Array]:
        kernel = Standardise(self.machine, x.shape, self.epsilon, stored(self.machine, self.dtype))
        operands = (a.astype(stored(self.machine, a.dtype)) for a in (x, scale, bias))
        return [kernel(*operands)[0].astype(self.dtype)]


@dataclasses.dataclass(frozen=True)
class Standardise(Kernel):
    shape: tuple[int, ...]
    epsilon: float
    dtype: np.dtype

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.shape, self.dtype)]

    def items(self) -> tuple[int, int]:
        rows = math.prod(self.shape[:-1])
        return rows, share(rows, 4 * self.shape[-1])

    def write(self, code: Code, task: Value, *buffers: Pointer) -> None:
        (x, scale, bias, y), channels = buffers, self.shape[-1]
        for row in code.range(*self.span(code, task)):
            totals = Variable(code.constant(0)), Variable(code.constant(0))
            for j, left in code.vectors(channels):
                value = (x + row * channels + j).load(left)
                for total, term in zip(totals, (value, value * value), strict=True):
                    total.set(total.get() + term)
            mean, mean_square = (code.sum_of_lanes(t.get()) * (1 / channels) for t in totals)
            variance = mean_square - mean * mean
            variance = code.select(variance < 0, code.constant(0), variance) + self.epsilon
            gain = code.constant(1) / code.apply("sqrt", variance)
            for j, left in code.vectors(channels):
                value = ((x + row * channels + j).load(left) - mean) * gain
                value = value * (scale + j).load(left) + (bias + j).load(left)
                (y + row * channels + j).store(value, left)
