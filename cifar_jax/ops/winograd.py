"""Winograd's convolution (Lavin and Gray, arXiv:1509.09308), for CPUs.

Convolving is multiplying polynomials, and polynomials multiply point by point. So cut the image
into tiles, transform tiles and kernel to their values at a few points, multiply the channels at
each point, and transform back. With 6x6 points a 3x3 kernel yields a 4x4 tile for 36 matrix
products, where the direct sum takes 144.

Both gradients are the same computation, with image, kernel and output changing places.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from cifar_jax.ops.conv import Axis, Convolution
from cifar_jax.ops.cpu_ops import (
    matmul,
    matmul_over_rows,
    matmul_transposed,
    mix,
    pack,
    unfused,
    unpack,
)

# The points, by their number; the last is always infinity. In bfloat16 these sets have half the
# error of the usual (0, ±1, ±2): about 1% of the output's deviation with six points.
POINTS = {4: (0, 1, -1), 5: (0.4, -0.4, 1.5, -1.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}

# From this many transformed values, a layer takes one column of points at a time. The values
# then stay in the cache between the transforms and the product.
CACHED_VALUES = 6_000_000

# A transformed array, on demand: from a first column of points and a count to their matrices.
Columns = Callable[[jax.Array | int, int], jax.Array]


class Factor(NamedTuple):
    """How the image, the kernel or the output [N, H, W, C] becomes a matrix at each point.

    The transform goes an axis at a time. `i` and `j` count the points down and across, and `t`
    and `u` the tiles. The way back, for whichever factor is the result, is the transpose.
    """

    down: np.ndarray  # [i, t, H]
    across: np.ndarray  # [j, u, W]
    images: int  # N
    matrix: tuple[int, int]

    def apply(self, x: jax.Array, dtype: DTypeLike) -> Columns:
        return functools.partial(self.apply_down, self.apply_across(x, dtype), dtype=dtype)

    def apply_across(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Maps [N, H, W, C] to packed [j, N, H, u * C]."""
        (points, tiles, width), height = self.across.shape, self.down.shape[-1]

        def run(x: jax.Array) -> jax.Array:
            x = mix(self.across.reshape(-1, width), pack(x, x.dtype), 1, dtype)
            return x.reshape(len(x), points, tiles, -1).swapaxes(0, 1)

        x = unfused(run, x.reshape(self.images * height, width, -1))
        return x.reshape(points, self.images, height, -1)

    def apply_down(
        self, x: jax.Array, first: jax.Array | int, count: int, dtype: DTypeLike
    ) -> jax.Array:
        """Maps `count` columns `j` of packed [j, N, H, u * C] to [j * i, *matrix]."""

        def run(x: jax.Array, first: jax.Array) -> jax.Array:
            x = lax.dynamic_slice_in_dim(x, first, count, allow_negative_indices=False)
            return unpack(mix(self.down.reshape(-1, x.shape[2]), x, 2, dtype)).swapaxes(1, 2)

        return unfused(run, x, first).reshape(-1, *self.matrix)

    def transpose_down(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Maps float32 [j * i, *matrix] to packed [j, N, H, u * C]."""
        points, tiles, height = self.down.shape
        x = x.reshape(len(x) // points, points * tiles, self.images, -1)
        return unfused(
            lambda x: mix(self.down.reshape(-1, height).T, x, 1, dtype).swapaxes(1, 2), x
        )

    def transpose_across(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Maps packed [j, N, H, u * C] to [N, H, W, C]."""
        (points, tiles, width), height = self.across.shape, self.down.shape[-1]

        def run(x: jax.Array) -> jax.Array:
            x = x.swapaxes(0, 1).reshape(self.images * height, points * tiles, -1)
            return unpack(mix(self.across.reshape(-1, width).T, x, 1, dtype))

        x = unfused(run, x.reshape(points, self.images * height, tiles, -1))
        return x.reshape(self.images, height, width, -1)


@dataclasses.dataclass(frozen=True)
class Winograd(Convolution):
    """A convolution of stride 1 with a window of at most 5x5."""

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        image, kernel, output = factors = self._factors(len(x), *w.shape[2:])
        sides = image.apply(x, x.dtype), kernel.apply(w, x.dtype)
        return _multiply(matmul, *sides, output, factors, x.dtype)

    def prepare(self, w: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The kernel at every point, [j * i, K, C]."""
        _, kernel, _ = self._factors(1, *w.shape[2:])
        return kernel.apply(w, dtype)(0, len(kernel.across)).mT

    def forward_prepared(self, x: jax.Array, prepared: jax.Array) -> jax.Array:
        image, kernel, output = self._factors(len(x), *prepared.mT.shape[1:])

        def columns(first: jax.Array | int, count: int) -> jax.Array:
            rows = len(kernel.down)
            if count * rows == len(prepared):
                return prepared
            packed = pack(prepared, x.dtype)
            return unpack(lax.dynamic_slice_in_dim(packed, first * rows, count * rows))

        sides = image.apply(x, x.dtype), columns
        return _multiply(matmul_transposed, *sides, output, (image, output), x.dtype)

    def input_gradient(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        image, kernel, output = factors = self._factors(len(dy), *w.shape[2:])
        sides = output.apply(dy, dy.dtype), kernel.apply(w, dy.dtype)
        return _multiply(matmul_transposed, *sides, image, factors, dy.dtype)

    def weight_gradient(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        image, kernel, output = factors = self._factors(len(x), x.shape[-1], dy.shape[-1])
        sides = image.apply(x, x.dtype), output.apply(dy, x.dtype)
        dw = _multiply(matmul_over_rows, *sides, kernel, factors, jnp.float32)
        return dw.reshape(*dw.shape[1:3], *kernel.matrix)

    def _factors(self, count: int, channels: int, features: int) -> tuple[Factor, Factor, Factor]:
        image, kernel, output = zip(_matrices(self.height), _matrices(self.width), strict=True)
        tiles = count * math.prod(matrix.shape[1] for matrix in image)
        return (
            Factor(*image, count, (tiles, channels)),
            Factor(*kernel, 1, (channels, features)),  # As one image, one tile, of C * K channels.
            Factor(*output, count, (tiles, features)),
        )


def _multiply(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    left: Columns,
    right: Columns,
    result: Factor,
    transformed: Sequence[Factor],
    result_dtype: DTypeLike,
) -> jax.Array:
    """Takes the `product` of two transformed arrays at each point, and transforms that back.

    The factors that are `transformed` on the way decide how many points to take at once.
    """

    def columns(first: jax.Array | int, count: int) -> jax.Array:
        values = product(left(first, count), right(first, count))
        return result.transpose_down(values, result_dtype)

    rows_of_points, columns_of_points = len(result.down), len(result.across)
    largest = max(math.prod(factor.matrix) for factor in transformed)
    if rows_of_points * columns_of_points * largest > CACHED_VALUES:
        y = lax.map(lambda column: columns(column, 1)[0], jnp.arange(columns_of_points))
    else:
        y = columns(0, columns_of_points)
    return result.transpose_across(y, result_dtype)


def _matrices(axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transforms [points, tiles, length] of the image, the kernel and the output."""

    def tiles(points: int) -> int:
        return math.ceil(axis.outputs / (points - axis.window + 1))

    points = min((n for n in POINTS if n > axis.window), key=lambda n: n * tiles(n))
    step = points - axis.window + 1

    def evaluate(terms: int) -> np.ndarray:
        """From a polynomial's coefficients to its values. At infinity the highest one counts."""
        return np.vstack([np.vander(POINTS[points], terms, increasing=True), np.eye(terms)[-1]])

    interpolate = np.linalg.inv(evaluate(points)).T.round(12)
    image_tiles = axis.cutter(tiles(points), points, step)
    output_tiles = Axis(axis.outputs, 1, 1, (0, 0)).cutter(tiles(points), step, step)
    return (
        (interpolate @ image_tiles).swapaxes(0, 1),
        evaluate(axis.window)[:, None],
        (evaluate(step) @ output_tiles).swapaxes(0, 1),
    )
