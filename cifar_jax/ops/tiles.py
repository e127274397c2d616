"""How a convolution is cut into matrix products.

A method cuts the images into tiles. It turns each tile into one row at each of some points, and
the rows at a point are multiplied by the kernel's matrix for that point. `Windows` is the direct
sum: a tile is one window, and there is one point. `winograd.py` has the other method.
"""

import dataclasses

from cifar_jax.ops.code import Code
from cifar_jax.ops.values import Index, Pointer, Value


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
        """The input's gradient is a convolution of the outputs, spread `stride` apart."""
        size, before = (self.outputs - 1) * self.stride + 1, self.padding[0]
        return Axis(size, self.window, 1, (self.window - 1 - before, self.size + before - size))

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
        image, top, left = corner_of(tile, height, width)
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

    def from_kernel(self, values: list[Value]) -> list[Value]:
        """From weights to their values at each point."""
        return values

    def output_pixels(self, code: Code, y: Pointer, tile: Index) -> tuple[list[Pointer], ...]:
        """Where a tile's results go, and the pixels to fetch ahead of time."""
        return [y + tile * self.features], []

    def to_output(self, values: list[Value]) -> list[Value]:
        """From the products at each point to a tile's pixels."""
        return values

    def to_kernel(self, values: list[Value]) -> list[Value]:
        """From the products at each point to the weights' gradient."""
        return values


def corner_of(tile: Index, height: Axis, width: Axis) -> tuple[Index, Index, Index]:
    """A tile's image, and its first row and column there."""
    line, column = tile // width.outputs, tile % width.outputs
    top = line % height.outputs * height.stride - height.padding[0]
    return line // height.outputs, top, column * width.stride - width.padding[0]


def _copy(code: Code, source: Pointer, target: Pointer, count: int) -> None:
    """May write up to a vector too many, as zeros."""
    lanes = min(code.lanes * 4 // source.dtype.itemsize, 1 << (count - 1).bit_length())
    whole = count - count % lanes
    for start in code.range(0, whole, lanes):
        (target + start).write((source + start).read(lanes))
    if whole < count:
        (target + whole).write((source + whole).read(lanes, count - whole))
