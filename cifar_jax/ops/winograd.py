"""Winograd's convolution (Lavin and Gray, arXiv:1509.09308), for stride 1.

Convolving is multiplying polynomials, and polynomials multiply point by point. So transform tiles
and kernel to their values at a few points, multiply the channels there, and transform back. With
6x6 points a 3x3 kernel yields a 4x4 tile for 36 products, where the direct sum takes 144.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cifar_jax.ops.code import LINE, Code
from cifar_jax.ops.tiles import Axis, Windows, corner_of
from cifar_jax.ops.values import Index, Pointer, Value

# The points, by their number; the last is always infinity. In bfloat16 the set of six has half the
# error of the usual (0, ±1, ±2): about 1% of the output's deviation.
POINTS = {
    4: (0, 1, -1),
    5: (0.4, -0.4, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 2, -2, 0.5, -0.5),
}


class Side(NamedTuple):
    """How the input or the output is cut into tiles, down and across, and taken to the points."""

    axes: tuple[Axis, Axis]
    matrices: tuple[np.ndarray, np.ndarray]
    channels: int

    def pixels(self, x: Pointer, tile: Index, other: Pointer) -> list[Pointer]:
        """The address of each pixel of a tile, or `other` for those outside the image."""
        (height, width), (corner, top, left) = self.axes, self._corner(x, tile)
        beside = [width.outside(left + j) for j in range(width.window)]
        beyond = [height.outside(top + i) for i in range(height.window)]
        return [
            (corner + (i * width.size + j) * self.channels)
            .unless(beside[j], other)
            .unless(beyond[i], other)
            for i, j in np.ndindex(height.window, width.window)
        ]

    def coming(self, x: Pointer, tile: Index) -> list[Pointer]:
        """The pixels that a later tile is the first to touch. The CPU cannot foresee them."""
        corner, _, _ = self._corner(x, tile + (2 if self.channels > 64 else 4))
        rows, columns = (range(axis.window - axis.stride, axis.window) for axis in self.axes)
        return [corner + (i * self.axes[1].size + j) * self.channels for i in rows for j in columns]

    def to_points(
        self, code: Code, x: Pointer, tile: Index, count: int, rows: Pointer, plane: int
    ) -> None:
        pixels, coming = self.pixels(x, tile, code.zeros(count, x.dtype)), self.coming(x, tile)
        for j, left in code.vectors(count):
            for pixel in coming:
                (pixel + j).prefetch()
            values = _transform(self.matrices, lambda i: (pixels[i] + j).load(left))  # noqa: B023
            for point, value in enumerate(values):
                (rows + j + point * plane).store(value)

    def _corner(self, x: Pointer, tile: Index) -> tuple[Pointer, Index, Index]:
        (height, width), (image, top, left) = self.axes, corner_of(tile, *self.axes)
        return x + ((image * height.size + top) * width.size + left) * self.channels, top, left


@dataclasses.dataclass(frozen=True)
class Winograd(Windows):
    most_points: int = 6  # along an axis. More save more products, and lose more accuracy.

    @functools.cached_property
    def _plan(self) -> tuple[Side, Side, tuple[np.ndarray, np.ndarray]]:
        """The input, the output and the kernel's matrices."""
        plans = (_plan_axis(axis, self.most_points) for axis in (self.height, self.width))
        inputs, image, outputs, output, kernel = zip(*plans, strict=True)
        return Side(inputs, image, self.channels), Side(outputs, output, self.features), kernel

    @property
    def points(self) -> int:
        return math.prod(axis.window for axis in self._plan[0].axes)

    @property
    def taps(self) -> int:
        return 1

    @property
    def tiles(self) -> int:
        return self.images * math.prod(axis.outputs for axis in self._plan[0].axes)

    def from_input(
        self, code: Code, x: Pointer, tile: Index, count: int, rows: Pointer, plane: int
    ) -> None:
        self._plan[0].to_points(code, x, tile, count, rows, plane)

    def from_output(
        self, code: Code, dy: Pointer, tile: Index, count: int, rows: Pointer, plane: int
    ) -> None:
        self._plan[1].to_points(code, dy, tile, count, rows, plane)

    def from_kernel(self, values: list[Value]) -> list[Value]:
        return list(_transform(self._plan[2], values.__getitem__))

    def output_pixels(self, code: Code, y: Pointer, tile: Index) -> tuple[list[Pointer], ...]:
        discarded, output = code.scratch(self.features + LINE, y.dtype), self._plan[1]
        return output.pixels(y, tile, discarded), output.coming(y, tile)

    def to_output(self, values: list[Value]) -> list[Value]:
        return list(_transform([matrix.T for matrix in self._plan[1].matrices], values.__getitem__))

    def to_kernel(self, values: list[Value]) -> list[Value]:
        return list(_transform([matrix.T for matrix in self._plan[2]], values.__getitem__))


def _plan_axis(axis: Axis, most: int) -> tuple[Axis, np.ndarray, Axis, np.ndarray, np.ndarray]:
    """The input's tiles and matrix, the output's, and the kernel's matrix."""

    def tiles(points: int) -> int:
        return math.ceil(axis.outputs / (points - axis.window + 1))

    points = min((n for n in POINTS if axis.window < n <= most), key=lambda n: n * tiles(n))
    step = points - axis.window + 1

    def evaluate(terms: int) -> np.ndarray:
        """From a polynomial's coefficients to its values. At infinity the highest one counts."""
        return np.vstack([np.vander(POINTS[points], terms, increasing=True), np.eye(terms)[-1]])

    interpolate = np.linalg.inv(evaluate(points)).T.round(12)
    # The kernel is transformed least often, so it takes the factor that makes these end in 1.
    scale = np.array([[row[row != 0][-1]] for row in interpolate])
    extra = tiles(points) * step - axis.outputs
    return (
        Axis(axis.size, points, step, (axis.padding[0], axis.padding[1] + extra)),
        interpolate / scale,
        Axis(axis.outputs, step, step, (0, extra)),
        evaluate(step),
        evaluate(axis.window) * scale,
    )


def _transform(matrices: Sequence[np.ndarray], load: Callable[[int], Value]) -> Iterator[Value]:
    """`down @ values @ across.T`, row by row, in an order that keeps few values alive."""
    down, across = matrices
    height, width = down.shape[1], across.shape[1]
    columns = [_apply(down, [load(i * width + j) for i in range(height)]) for j in range(width)]
    for row in zip(*columns, strict=True):
        yield from _apply(across, row)


def _apply(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """`matrix @ values`, grouped so that the points p and -p have sums in common to reuse."""
    results = []
    for row in matrix.round(9):
        places = np.flatnonzero(row).tolist()
        paired = len(set(abs(row[places]))) < len(places)
        groups: dict[float, list[tuple[float, Value]]] = {}
        for place in places:
            groups.setdefault(abs(row[place]) if paired else place % 2, []).append(
                (row[place], values[place])
            )
        parts = []
        for terms in groups.values():
            factor = next((weight for weight, _ in terms if abs(weight) == 1), terms[-1][0])
            parts.append((factor, _sum([(weight / factor, value) for weight, value in terms])))
        results.append(_sum(parts))
    return results


def _sum(terms: list[tuple[float, Value]]) -> Value:
    """Starts from a term of weight 1, so that each other costs one instruction."""
    ordered = sorted(terms, key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, (value * weight for weight, value in ordered))
