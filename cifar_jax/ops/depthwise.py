"""Convolutions of each channel by itself. They hold no matrix product, so they have own kernels."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from cifar_jax.ops.backend import stored
from cifar_jax.ops.code import Code
from cifar_jax.ops.conv import Convolution, sum_parts
from cifar_jax.ops.sliding import Sliding
from cifar_jax.ops.tiles import Axis
from cifar_jax.ops.values import Index, Pointer, Value, Variable


@dataclasses.dataclass(frozen=True)
class Depthwise(Convolution):
    """Images `x` [N, H, W, C] and a kernel `w` [h, w, 1, C]."""

    def prepare(self, w: jax.Array, dtype: DTypeLike) -> jax.Array:
        return w.astype(jnp.float32)

    def forward_prepared(self, x: jax.Array, prepared: jax.Array) -> jax.Array:
        x = x.astype(stored(self.machine, x.dtype))
        shape = len(x), self.height, self.width, self.channels
        return DepthwiseForward(self.machine, *shape, x.dtype)(x, prepared)[0]

    def input_gradient(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        gaps = [(0, 0, stride - 1) for stride in (1, self.height.stride, self.width.stride, 1)]
        mirrored = dataclasses.replace(
            self, height=self.height.reversed(), width=self.width.reversed()
        )
        return mirrored.forward(lax.pad(dy, jnp.zeros((), dy.dtype), gaps), w[::-1, ::-1])

    def weight_gradient(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        dtype, shape = (
            stored(self.machine, x.dtype),
            (len(x), self.height, self.width, self.channels),
        )
        kernel = DepthwiseGradient(self.machine, *shape, dtype)
        return sum_parts(kernel(x.astype(dtype), dy.astype(dtype))[0])


@dataclasses.dataclass(frozen=True)
class DepthwiseForward(Sliding):
    """A run of outputs along a line shares each pixel and weight that is loaded."""

    def write(self, code: Code, task: Value, *buffers: Pointer) -> None:
        (x, w, y), width, channels = buffers, self.width, self.channels
        rows, zeros = self.height.outputs, code.zeros(channels, x.dtype)
        run = math.ceil(width.outputs / math.ceil(width.outputs / 8))
        for line in code.range(*self.span(code, task)):
            for start in code.range(0, width.outputs, run):
                first = code.minimum(start, width.outputs - run)  # The last run may overlap.
                left_edge = first * width.stride - width.padding[0]
                for j, left in code.vectors(channels):
                    totals = [Variable(code.constant(0)) for _ in range(run)]
                    for i, source in self.meets(code, self.height, line // rows, line % rows):
                        corner = x + ((source * width.size + left_edge) * channels + j)
                        pixels = [
                            (corner + k * channels)
                            .unless(width.outside(left_edge + k), zeros)
                            .load(left)
                            for k in range((run - 1) * width.stride + width.window)
                        ]
                        for k in range(width.window):
                            weight = (w + (i * width.window * channels + j) + k * channels).load(
                                left
                            )
                            for total, pixel in zip(
                                totals, pixels[k :: width.stride], strict=False
                            ):
                                total.set(total.get() + pixel * weight)
                    target = y + ((line * width.outputs + first) * channels + j)
                    for k, total in enumerate(totals):
                        (target + k * channels).store(total.get(), left)


@dataclasses.dataclass(frozen=True)
class DepthwiseGradient(Sliding):
    """Images and the output's gradient to each image's share of the weights', [N, h, w, 1, C]."""

    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = (self.images, self.height.window, self.width.window, 1, self.channels)
        return [jax.ShapeDtypeStruct(shape, np.float32)]

    def items(self) -> tuple[int, int]:
        return self.images, 1

    def write(self, code: Code, task: Value, *buffers: Pointer) -> None:
        (x, dy, dw), channels, across = buffers, self.channels, self.width.window
        taps = self.height.window * across

        def pairs(axis: Axis, place: Index) -> Iterator[tuple[Index, Index]]:
            """A loop over the outputs whose window has a pixel at this place, with that pixel."""
            shift = axis.padding[0] - place
            low, high = (
                code.maximum(end + shift + axis.stride - 1, 0) // axis.stride
                for end in (0, axis.size)
            )
            for output in code.range(low, code.minimum(high, axis.outputs)):
                yield output, output * axis.stride - shift

        def term(output: Index, pixel: Index, j: Index, left: Index) -> Value:
            return (dy + output * channels + j).load(left) * (x + pixel * channels + j).load(left)

        for vectors in self.chunks(code):
            for tap in code.range(0, taps):

                def visits(tap: Index = tap) -> Iterator[tuple[Index, Index]]:
                    for row, y in pairs(self.height, tap // across):
                        for column, position in pairs(self.width, tap % across):
                            output = (
                                task * self.height.outputs + row
                            ) * self.width.outputs + column
                            yield output, (task * self.height.size + y) * self.width.size + position

                self.add_up(code, dw + (task * taps + tap) * channels, visits, vectors, term)
