"""The kernels of convolutions and dense layers, for either method of `tiles.py`.

A task takes a block of tiles from the input through the products to the result, so that what
lies between never leaves the cache.
"""

import dataclasses
import math

import jax
import numpy as np

from cifar_jax.ops.code import LINE, Code, Index, Pointer, Value, round_up
from cifar_jax.ops.kernel import TASK_BYTES, Kernel, share
from cifar_jax.ops.machine import cores
from cifar_jax.ops.product import block_height, multiply, panel_width, per_word
from cifar_jax.ops.tiles import Windows, flat

BLOCK_BYTES = 400_000  # of a task's rows and sums, for a second-level cache of 1 MB
FEWEST_TILES = 48  # in a task of a wide layer: each task reads all the weights
WORDS_OF_TILES = 32  # that the weight gradient transforms at a time
DEPTH_STEP = 128  # words of depth at a time, so that the weights stay in the first cache


@dataclasses.dataclass(frozen=True)
class _Products(Kernel):
    method: Windows
    dtype: np.dtype  # of the factors

    @property
    def depth(self) -> int:
        return self.method.taps * self.method.channels

    @property
    def words(self) -> int:
        return math.ceil(self.depth / per_word(self.dtype))

    @property
    def width(self) -> int:
        return panel_width(self.machine, self.method.features)

    @property
    def panels(self) -> int:
        return math.ceil(self.method.features / self.width)

    def spaced(self, count: int) -> int:
        """Room for `count` elements in an odd number of lines, so that strides do not collide."""
        line = LINE // self.dtype.itemsize
        return (math.ceil(count / line) | 1) * line


@dataclasses.dataclass(frozen=True)
class Pack(_Products):
    """Rounds and transforms float32 weights, into the order in which `Forward` reads them.

    With `backward` they are those of the opposite direction: mirrored, and features first.
    """

    backward: bool

    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = (self.panels, self.method.points, self.words, self.width)
        return [jax.ShapeDtypeStruct(shape, np.float32)]

    @property
    def _cells(self) -> tuple[int, int]:
        """The number of cells, each a vector's length deep and a panel wide, and a task's share."""
        cells = math.ceil(self.depth / self.machine.lanes) * self.panels
        return cells, share(cells, self.method.points * self.machine.lanes * self.width * 4)

    def tasks(self) -> int:
        return math.ceil(self._cells[0] / self._cells[1])

    def write(self, code: Code, task: Value, w: Pointer, packed: Pointer) -> None:  # type: ignore[override]
        method, lanes, width, depth = self.method, code.lanes, self.width, self.depth
        features, pair, (cells, each) = method.features, per_word(self.dtype), self._cells
        taps = method.height.window * method.width.window // method.taps
        zeros, square = code.zeros(lanes, w.dtype), code.scratch(taps * lanes * width, w.dtype)

        for cell in code.range(task * each, code.minimum(task * each + each, cells)):
            # Cells follow each other as `w` does in memory.
            down = cells // self.panels
            top, panel = (
                (cell % down, cell // down)
                if self.backward
                else (cell // self.panels, cell % self.panels)
            )
            top, first = top * lanes, panel * width
            for tap in code.range(0, taps):
                for j in code.range(0, width, lanes):
                    if self.backward:
                        start, line, place, shape = (
                            w + (taps - 1 - tap) * depth * features,
                            first + j,
                            top,
                            (features, depth),
                        )
                    else:
                        start, line, place, shape = (
                            w + tap * depth * features,
                            top,
                            first + j,
                            (depth, features),
                        )
                    left = (
                        shape[1] - place if shape[1] % (lanes if self.backward else width) else None
                    )
                    corner = start + (line * shape[1] + place)
                    rows = [
                        (corner + i * shape[1]).unless(line + i >= shape[0], zeros).load(left)
                        for i in range(lanes)
                    ]
                    for i, row in enumerate(code.transpose(rows) if self.backward else rows):
                        (square + ((tap * lanes + i) * width + j)).store(row)

            for i in code.range(0, code.minimum(lanes, depth - top), pair):
                for j in code.range(0, width, lanes):
                    halves = [
                        method.from_kernel(
                            [
                                (square + (i * width + j) + (tap * lanes + half) * width).load()
                                for tap in range(taps)
                            ]
                        )
                        for half in range(pair)
                    ]
                    target = packed + (
                        (panel * method.points * self.words + (top + i) // pair) * width + j
                    )
                    for point, values in enumerate(zip(*halves, strict=True)):
                        parts = [code.narrow(value, self.dtype) for value in values]
                        word = code.interleave(*parts) if pair == 2 else parts[0]
                        (target + point * self.words * width).write(word)


@dataclasses.dataclass(frozen=True)
class Forward(_Products):
    """Images [N, H, W, C] and packed weights to [N, H', W', K]."""

    def results(self) -> list[jax.ShapeDtypeStruct]:
        method = self.method
        shape = (method.images, method.height.outputs, method.width.outputs, method.features)
        return [jax.ShapeDtypeStruct(shape, self.dtype)]

    @property
    def _shares(self) -> tuple[int, int]:
        """A task's tiles and panels. Tasks share out the panels only if tiles are scarce."""
        tiles, points = self.method.tiles, self.method.points
        if points * self.words * self.method.features * (tiles + 16) < 32 * TASK_BYTES:
            return tiles, self.panels
        fitting = BLOCK_BYTES // (4 * points * (self.words + self.width))
        blocks = math.ceil(tiles / min(max(fitting, FEWEST_TILES), 192))
        groups = 1
        if blocks < 4 * cores() and blocks % cores():
            groups = math.gcd(self.panels, cores()) if tiles < self.method.features else 1
            blocks = round_up(blocks * groups, cores()) // groups
        each = math.ceil(tiles / blocks)
        if blocks >= 4 * cores():
            each = round_up(each, block_height(self.machine, self.width, 10**6))
        return each, self.panels // groups

    def tasks(self) -> int:
        tiles, panels = self._shares
        return math.ceil(self.method.tiles / tiles) * (self.panels // panels)

    def write(self, code: Code, task: Value, x: Pointer, packed: Pointer, y: Pointer) -> None:  # type: ignore[override]
        method, width, words = self.method, self.width, self.words
        tiles, panels = self._shares
        height = block_height(self.machine, width, tiles)
        room, stride = round_up(tiles, height), round_up(self.depth + self.depth % 2, code.lanes)
        plane, sums_plane = self.spaced(room * stride), room * width + LINE // 4
        rows = code.scratch(method.points * plane + LINE, self.dtype)
        sums = code.scratch(method.points * sums_plane, np.float32)

        groups = self.panels // panels
        first, first_panel = task // groups * tiles, task % groups * panels
        count = code.minimum(tiles, method.tiles - first)
        for i in code.range(0, count):
            method.from_input(code, x, first + i, method.channels, rows + i * stride, plane)

        step = math.ceil(words / math.ceil(words / DEPTH_STEP))
        for panel in code.range(first_panel, first_panel + panels):
            for point in code.range(0, method.points):
                for start in code.range(0, words, step):
                    weights = packed + ((panel * method.points + point) * words + start) * width
                    multiply(
                        code,
                        sums + point * sums_plane,
                        rows + (point * plane + start * per_word(self.dtype)),
                        weights,
                        rows=count,
                        depth=code.minimum(step, words - start),
                        block=(height, width),
                        left_strides=(stride // per_word(self.dtype), 1),
                        right_stride=width,
                        add=start > 0,
                        ahead=(weights + step * width, math.ceil(4 * width * height / room)),
                    )
            for i in code.range(0, count):
                self._finish(code, sums + i * width, sums_plane, y, first + i, panel * width)

    def _finish(
        self, code: Code, sums: Pointer, plane: int, y: Pointer, tile: Index, first: Index
    ) -> None:
        """Stores one panel of one tile."""
        method, features = self.method, self.method.features
        pixels = method.output_pixels(code, y, tile)
        for j in code.range(
            0,
            code.minimum(self.width, features - first) if features % self.width else self.width,
            code.lanes,
        ):
            left = features - first - j if features % code.lanes else None
            for pixel in method.coming_output(y, tile):
                (pixel + (first + j)).prefetch()
            values = method.to_output([(sums + j + p * plane).load() for p in range(method.points)])
            for pixel, value in zip(flat(pixels), flat(values), strict=True):
                (pixel + (first + j)).store(value, left)


@dataclasses.dataclass(frozen=True)
class WeightGradient(_Products):
    """Images and the output's gradient to float32 [parts, h, w, C, K], which add up to the answer.

    A task has some channels, some features and one part of the tiles. The parts depend on the
    shape alone, so the order of the additions is the same on any number of cores.
    """

    def results(self) -> list[jax.ShapeDtypeStruct]:
        method = self.method
        window = (method.height.window, method.width.window)
        shape = (self._shares[0], *window, method.channels, method.features)
        return [jax.ShapeDtypeStruct(shape, np.float32)]

    @property
    def _shares(self) -> tuple[int, int, int]:
        """The number of parts, and a task's channels and features."""
        method = self.method
        most = (128, 128) if method.points > 1 else (max(64, 512 // method.taps), 256)
        channels, features = map(_divisor, (method.channels, method.features), most)
        blocks = method.channels // channels * (method.features // features)
        parts = min(method.tiles // (256 if method.points > 1 else 1024), math.ceil(32 / blocks))
        return 1 << max(parts.bit_length() - 1, 0), channels, features

    def tasks(self) -> int:
        parts, channels, features = self._shares
        return parts * (self.method.channels // channels) * (self.method.features // features)

    def write(self, code: Code, task: Value, x: Pointer, dy: Pointer, dw: Pointer) -> None:  # type: ignore[override]
        method, pair, points = self.method, per_word(self.dtype), self.method.points
        parts, channels, features = self._shares
        across, down = method.features // features, method.channels // channels
        part, channel = task // (across * down), task // across % down * channels
        feature = task % across * features
        depth, width = method.taps * channels, panel_width(self.machine, features)
        height = block_height(self.machine, width, depth)
        room, panels = round_up(depth, height), math.ceil(features / width)

        each = round_up(math.ceil(method.tiles / parts), pair)
        first, end = part * each, code.minimum(part * each + each, method.tiles)
        steps = math.ceil(each / pair / math.ceil(each / pair / WORDS_OF_TILES))
        sides = [
            _Side(self, code, method.from_input, x + channel, channels, room, steps),
            _Side(self, code, method.from_output, dy + feature, features, panels * width, steps),
        ]
        plane = panels * room * width + LINE // 4
        sums = code.scratch(points * plane, np.float32)

        for start in code.range(first, end, steps * pair):
            count = code.minimum(steps, (end - start + (pair - 1)) // pair)
            for side in sides:
                for step in code.range(0, count):
                    side.fill(step, start + step * pair, end)
            for point in code.range(0, points):
                for panel in code.range(0, panels):
                    target = sums + (point * plane + panel * room * width)
                    multiply(
                        code,
                        target,
                        sides[0].rows + point * sides[0].plane,
                        sides[1].rows + (point * sides[1].plane + panel * width * pair),
                        rows=depth,
                        depth=count,
                        block=(height, width),
                        left_strides=(1, sides[0].stride // pair),
                        right_stride=sides[1].stride // pair,
                        add=start > first,
                        ahead=(target + height * width, math.ceil(4 * height * width / steps)),
                    )

        size = method.channels * method.features
        dw += part * (method.height.window * method.width.window * size) + feature
        for row in code.range(0, depth):
            target = dw + (row // channels * size + (channel + row % channels) * method.features)
            for j, left in code.vectors(features):
                source = sums + ((j // width * room + row) * width + j % width)
                values = method.to_kernel([(source + p * plane).load() for p in range(points)])
                for tap, value in enumerate(values):
                    (target + j + tap * size).store(value, left)


class _Side:
    """One factor of the weight gradient: at each point, a row of words for each step."""

    def __init__(
        self,
        kernel: WeightGradient,
        code: Code,
        cut,
        source: Pointer,
        count: int,
        length: int,
        steps: int,
    ) -> None:
        self.code, self.cut, self.source, self.count = code, cut, source, count
        self.points, self.pair = kernel.method.points, per_word(kernel.dtype)
        self.length = round_up(length, code.lanes)
        self.stride = kernel.spaced(
            (self.length + (code.lanes if self.pair == 1 else 0)) * self.pair
        )
        self.plane = kernel.spaced(steps * self.stride)
        self.rows = code.scratch(self.points * self.plane, kernel.dtype)

    def fill(self, step: Index, tile: Index, end: Index) -> None:
        code, target = self.code, self.rows + step * self.stride
        if self.pair == 1:
            self.cut(code, self.source, tile, self.count, target, self.plane)
            return
        # The sum runs over tiles, so a word holds the same channel of two of them.
        plane = self.length + 2 * code.lanes
        half = self.points * plane
        both = code.scratch(2 * half, self.rows.dtype)
        for i in code.range(0, code.minimum(2, end - tile)):
            self.cut(code, self.source, tile + i, self.count, both + i * half, plane)
        second = (both + half).unless(tile + 1 >= end, code.zeros(half, both.dtype))
        for point in code.range(0, self.points):
            starts = range(0, self.length, code.lanes)
            for j in starts if len(starts) <= 16 else code.range(0, self.length, code.lanes):
                a, b = ((each + point * plane + j).read(code.lanes) for each in (both, second))
                (target + point * self.plane + 2 * j).write(code.interleave(a, b))


def _divisor(count: int, most: int) -> int:
    """The largest equal share of whole vectors, not far above `most`; or else all."""
    return next((n for n in range(most * 5 // 4 // 16 * 16, 31, -16) if count % n == 0), count)
