"""The two ways to cut a convolution into matrix products.

A method cuts the images into tiles. It turns each tile into one row at each of some points, and
the rows at a point are multiplied by the kernel's matrix for that point. `Windows` is the direct
sum: a tile is one window, and there is one point. `Winograd` saves products.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cifar_jax.ops.code import LINE, Code, Index, Pointer, Value

# Winograd's points, by their number; the last is always infinity. In bfloat16 these sets have half
# the error of the usual (0, ±1, ±2): about 1% of the output's deviation with six points.
POINTS = {
    4: (0, 1, -1),
    5: (0.4, -0.4, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 2, -2, 0.5, -0.5),
}

Grid = list[list[Any]]
# Given a vector of features of a tile, as rows of pixels, and the number of the first feature.
Finish = Callable[[Grid, Index, Index | None], Grid]


@dataclasses.dataclass(frozen=True)
class Axis:
    """How a window moves along the height or the width of its input."""

    size: int
    window: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def outputs(self) -> int:
        return (self.size + sum(self.padding) - self.window) // self.stride + 1

    def reversed(self) -> "Axis":
        """At stride 1, the input's gradient is a convolution too, with the kernel mirrored."""
        low, high = (self.window - 1 - pad for pad in self.padding)
        return Axis(self.outputs, self.window, 1, (low, high))

    def outside(self, position: Index) -> Value | bool:
        """Whether a position in one of the windows lies in the padding."""
        return max(self.padding) > 0 and (position < 0) | (position >= self.size)


@dataclasses.dataclass(frozen=True)
class Windows:
    """A tile's row is a copy of its window, [h * w * C]."""

    images: int
    height: Axis
    width: Axis
    channels: int
    features: int

    @property
    def points(self) -> int:
        return 1

    @property
    def taps(self) -> int:
        """How many values each channel puts into a row."""
        return self.height.window * self.width.window

    @property
    def tiles(self) -> int:
        return self.images * self.height.outputs * self.width.outputs

    def from_input(
        self, code: Code, x: Pointer, tile: Index, count: int, rows: Pointer, plane: int
    ) -> None:
        """Writes a tile's rows, `plane` apart, for `count` channels. Zeros follow each row."""
        height, width, channels = self.height, self.width, self.channels
        image, top, left = _corner(tile, height, width)
        zeros = code.zeros(width.window * channels, x.dtype)

        def copy(run: int) -> None:
            for i in code.range(0, height.window) if height.window > 3 else range(height.window):
                line = x + (image * height.size + top + i) * (width.size * channels)
                for j in code.range(0, width.window, run):
                    source = (line + (left + j) * channels).unless(height.outside(top + i), zeros)
                    if run < width.window or width.window == 1:
                        source = source.unless(width.outside(left + j), zeros)
                    _copy(code, source, rows + (i * width.window + j) * count, run * count)

        if count == channels and width.window > 1:  # A line of the window is in one piece.
            cut = (
                code.integer(0).equals(1)
                | width.outside(left)
                | width.outside(left + width.window - 1)
            )
            with code.when(cut):
                copy(1)
            with code.when(cut.equals(0)):
                copy(width.window)
        else:
            copy(1)
        if self.taps * count % 2:
            (rows + self.taps * count).store(code.constant(0))

    def from_output(
        self, code: Code, dy: Pointer, tile: Index, count: int, rows: Pointer, plane: int
    ) -> None:
        """The same for `count` features of the output's gradient."""
        _copy(code, dy + tile * self.features, rows, count)

    def output_pixels(self, code: Code, y: Pointer, tile: Index) -> Grid:
        return [[y + tile * self.features]]

    def coming_output(self, y: Pointer, tile: Index) -> list[Pointer]:
        return []

    def to_output(self, values: list[Value]) -> Grid:
        """From the products at each point to a tile's pixels."""
        return [values]

    def from_kernel(self, values: list[Value]) -> list[Value]:
        return values

    to_kernel = from_kernel


@dataclasses.dataclass(frozen=True)
class Winograd(Windows):
    """Winograd's convolution (Lavin and Gray, arXiv:1509.09308), for stride 1.

    Convolving is multiplying polynomials, and polynomials multiply point by point. So transform
    tiles and kernel to their values at a few points, multiply there, and transform back. With 6x6
    points a 3x3 kernel yields a 4x4 tile for 36 products, where the direct sum takes 144.
    """

    most_points: int = 6  # along an axis. More save more products, and lose more accuracy.

    @functools.cached_property
    def _axes(self) -> tuple[tuple[Any, ...], ...]:
        """Down and across: the tiles of the input and of the output, and the three transforms."""
        return tuple(
            zip(*(_plan(a, self.most_points) for a in (self.height, self.width)), strict=True)
        )

    @property
    def points(self) -> int:
        return math.prod(axis.window for axis in self._axes[0])

    @property
    def taps(self) -> int:
        return 1

    @property
    def tiles(self) -> int:
        return self.images * math.prod(axis.outputs for axis in self._axes[0])

    def from_input(
        self, code: Code, x: Pointer, tile: Index, count: int, rows: Pointer, plane: int
    ) -> None:
        _transform_tile(
            code, self._axes[2], self._axes[0], self.channels, x, tile, count, rows, plane
        )

    def from_output(
        self, code: Code, dy: Pointer, tile: Index, count: int, rows: Pointer, plane: int
    ) -> None:
        _transform_tile(
            code, self._axes[4], self._axes[1], self.features, dy, tile, count, rows, plane
        )

    def output_pixels(self, code: Code, y: Pointer, tile: Index) -> Grid:
        discarded = code.scratch(self.features + LINE, y.dtype)
        return _pixels(y, tile, *self._axes[1], self.features, discarded)

    def coming_output(self, y: Pointer, tile: Index) -> list[Pointer]:
        return _coming(y, tile, *self._axes[1], self.features)

    def to_output(self, values: list[Value]) -> Grid:
        return list(_transform([matrix.T for matrix in self._axes[4]], values.__getitem__))

    def from_kernel(self, values: list[Value]) -> list[Value]:
        return flat(_transform(self._axes[3], values.__getitem__))

    def to_kernel(self, values: list[Value]) -> list[Value]:
        return flat(_transform([matrix.T for matrix in self._axes[3]], values.__getitem__))


def flat(rows: Iterable[list[Any]]) -> list[Any]:
    return [item for row in rows for item in row]


def _plan(axis: Axis, most: int) -> tuple[Axis, Axis, np.ndarray, np.ndarray, np.ndarray]:
    """The tiles of the input and the output, and the transforms of input, kernel and output."""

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
        Axis(axis.outputs, step, step, (0, extra)),
        interpolate / scale,
        evaluate(axis.window) * scale,
        evaluate(step),
    )


def _corner(tile: Index, height: Axis, width: Axis) -> tuple[Index, Index, Index]:
    """A tile's image, and its first row and column there."""
    line, column = tile // width.outputs, tile % width.outputs
    top = line % height.outputs * height.stride - height.padding[0]
    return line // height.outputs, top, column * width.stride - width.padding[0]


def _pixels(x: Pointer, tile: Index, height: Axis, width: Axis, depth: int, other: Pointer) -> Grid:
    """The address of each pixel of a tile, or `other` for those outside the image."""
    image, top, left = _corner(tile, height, width)
    corner = x + ((image * height.size + top) * width.size + left) * depth
    beside = [width.outside(left + j) for j in range(width.window)]
    return [
        [
            (corner + (i * width.size + j) * depth).unless(beside[j], other).unless(beyond, other)
            for j in range(width.window)
        ]
        for i, beyond in enumerate(height.outside(top + i) for i in range(height.window))
    ]


def _coming(x: Pointer, tile: Index, height: Axis, width: Axis, depth: int) -> list[Pointer]:
    """The pixels that a later tile is the first to touch. The CPU cannot foresee their pattern."""
    image, top, left = _corner(tile + (2 if depth > 64 else 4), height, width)
    corner = x + ((image * height.size + top) * width.size + left) * depth
    rows, columns = (range(a.window - a.stride, a.window) for a in (height, width))
    return [corner + (i * width.size + j) * depth for i in rows for j in columns]


def _copy(code: Code, source: Pointer, target: Pointer, count: int) -> None:
    """May write up to a vector too many, as zeros."""
    lanes = min(code.lanes * 4 // source.dtype.itemsize, 1 << (count - 1).bit_length())
    whole = count - count % lanes
    for start in code.range(0, whole, lanes):
        (target + start).write((source + start).read(lanes))
    if whole < count:
        (target + whole).write((source + whole).read(lanes, count - whole))


def _transform_tile(
    code: Code,
    matrices: Sequence[np.ndarray],
    axes: Sequence[Axis],
    depth: int,
    x: Pointer,
    tile: Index,
    count: int,
    rows: Pointer,
    plane: int,
) -> None:
    sources = flat(_pixels(x, tile, *axes, depth, code.zeros(count, x.dtype)))
    coming = _coming(x, tile, *axes, depth)
    for start, left in code.vectors(count):
        for pixel in coming:
            (pixel + start).prefetch()
        lines = _transform(matrices, lambda i: (sources[i] + start).load(left))  # noqa: B023
        for point, value in enumerate(itertools.chain.from_iterable(lines)):
            (rows + start + point * plane).store(value)


def _transform(
    matrices: Sequence[np.ndarray], load: Callable[[int], Value]
) -> Iterator[list[Value]]:
    """The rows of `down @ values @ across.T`, in an order that keeps few values alive."""
    down, across = matrices
    height, width = down.shape[1], across.shape[1]
    columns = [_apply(down, [load(i * width + j) for i in range(height)]) for j in range(width)]
    return (_apply(across, line) for line in zip(*columns, strict=True))


def _apply(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """`matrix @ values`, grouped so that the points p and -p have sums in common to reuse."""
    results = []
    for row in matrix.round(9):
        places = np.flatnonzero(row)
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
