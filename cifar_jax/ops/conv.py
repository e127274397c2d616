"""Dense and convolution layers as matrix products, which is what XLA does well on CPUs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from cifar_jax.ops.bilinear import Bilinear
from cifar_jax.ops.cpu_ops import (
    matmul,
    matmul_over_rows,
    matmul_transposed,
    mix,
    operand,
    pack,
    unfused,
    unpack,
)


@dataclasses.dataclass(frozen=True)
class Product(Bilinear):
    """Rows `x` [..., C] times a matrix `w` [C, K]."""

    def plain(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w.astype(x.dtype)

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return matmul(_rows(x), operand(w, x.dtype)).reshape(*x.shape[:-1], -1)

    def input_gradient(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        return matmul_transposed(_rows(dy), operand(w, dy.dtype)).reshape(*dy.shape[:-1], -1)

    def weight_gradient(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        return matmul_over_rows(_rows(x), _rows(dy))

    def prepare(self, w: jax.Array, dtype: DTypeLike) -> jax.Array:
        """[K, C], which a product of few rows reads from memory in order."""
        return operand(w, dtype).T

    def forward_prepared(self, x: jax.Array, prepared: jax.Array) -> jax.Array:
        return matmul_transposed(_rows(x), prepared).reshape(*x.shape[:-1], -1)


def _rows(x: jax.Array) -> jax.Array:
    return operand(x, x.dtype).reshape(-1, x.shape[-1])


@dataclasses.dataclass(frozen=True)
class Axis:
    """How a convolution's window moves along the height or the width of its input."""

    size: int
    window: int
    stride: int
    padding: tuple[int, int]

    @property
    def outputs(self) -> int:
        return (self.size + sum(self.padding) - self.window) // self.stride + 1

    def cutter(self, count: int, length: int, step: int) -> np.ndarray:
        """The 0/1 matrix [count, length, size] that cuts the padded axis into runs."""
        positions = step * np.arange(count)[:, None] + np.arange(length) - self.padding[0]
        return (positions[..., None] == np.arange(self.size)).astype(float)


@dataclasses.dataclass(frozen=True)
class Convolution(Bilinear):
    """Images `x` [N, H, W, C] convolved with a kernel `w` [h, w, C, K].

    On CPUs each window is copied into a row, and the rows are multiplied by the kernel.
    """

    height: Axis
    width: Axis

    def plain(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            x,
            w.astype(x.dtype),
            window_strides=(self.height.stride, self.width.stride),
            padding=(self.height.padding, self.width.padding),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return Product().forward(self._unfold(x), w.reshape(-1, w.shape[-1]))

    def input_gradient(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        patches = Product().input_gradient(w.reshape(-1, w.shape[-1]), dy)
        return self._fold(patches, dy.dtype)

    def weight_gradient(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        dw = Product().weight_gradient(self._unfold(x), dy)
        return dw.reshape(self.height.window, self.width.window, x.shape[-1], dy.shape[-1])

    def prepare(self, w: jax.Array, dtype: DTypeLike) -> jax.Array:
        return Product().prepare(w.reshape(-1, w.shape[-1]), dtype)

    def forward_prepared(self, x: jax.Array, prepared: jax.Array) -> jax.Array:
        return Product().forward_prepared(self._unfold(x), prepared)

    def _cutters(self) -> list[np.ndarray]:
        return [
            axis.cutter(axis.outputs, axis.window, axis.stride).reshape(-1, axis.size)
            for axis in (self.height, self.width)
        ]

    def _unfold(self, x: jax.Array) -> jax.Array:
        """Maps images [N, H, W, C] to their windows [N, H', W', h * w * C]."""
        down, across = self._cutters()
        dtype, count = x.dtype, len(x)
        rows, columns = self.height.outputs, self.width.outputs

        def cut_down(x: jax.Array) -> jax.Array:
            x = mix(down, x, 1, dtype).reshape(count, rows, self.height.window, columns, -1)
            return unpack(x).swapaxes(2, 3)

        x = unfused(lambda x: mix(across, x, 2, dtype), pack(x, dtype))
        x = unfused(cut_down, x.reshape(count, self.height.size, columns, -1))
        return x.reshape(count, rows, columns, -1)

    def _fold(self, patches: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """The transpose of `_unfold`: adds each window back where it came from."""
        down, across = self._cutters()
        count, rows, columns, _ = patches.shape

        def add_down(x: jax.Array) -> jax.Array:
            x = x.reshape(count, rows, columns, self.height.window, -1).swapaxes(2, 3)
            return mix(down.T, x.reshape(count, len(down), columns, -1), 1, dtype)

        x = unfused(add_down, patches).reshape(count, self.height.size, len(across), -1)
        return unfused(lambda x: unpack(mix(across.T, x, 2, dtype)), x)
