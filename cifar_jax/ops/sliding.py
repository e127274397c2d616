"""Kernels that slide a window over each channel by itself, with no matrix product."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from cifar_jax.ops.code import Code
from cifar_jax.ops.kernel import Kernel, share
from cifar_jax.ops.tiles import Axis
from cifar_jax.ops.values import Index, Pointer, Value, Variable

# The vectors of channels being worked on: where each starts, and how many channels remain there.
Vectors = list[tuple[Index, Index | None]]
# A loop over the pixels that meet the present one: the place in the window, and the pixel's number.
Visits = Callable[[], Iterator[tuple[Index, Index]]]


@dataclasses.dataclass(frozen=True)
class Sliding(Kernel):
    """Each output visits the pixels of its window; `backward`, each pixel the windows over it.

    So no two tasks ever add to one place. Padding is skipped, not read.
    """

    images: int
    height: Axis
    width: Axis
    channels: int
    dtype: np.dtype
    backward: bool = False

    def pixel(
        self, code: Code, here: Index, visits: Visits, vectors: Vectors, *buffers: Any
    ) -> None:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, int, int, int]:
        rows, columns = (a.size if self.backward else a.outputs for a in (self.height, self.width))
        return self.images, rows, columns, self.channels

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.shape, self.dtype)]

    def items(self) -> tuple[int, int]:
        images, rows, columns, channels = self.shape
        line_bytes = columns * channels * 2 * self.height.window * self.width.window
        return images * rows, share(images * rows, line_bytes)

    def write(self, code: Code, task: Value, *buffers: Pointer) -> None:
        _, rows, columns, _ = self.shape
        for line in code.range(*self.span(code, task)):
            for column in code.range(0, columns):

                def visits(
                    line: Index = line, column: Index = column
                ) -> Iterator[tuple[Index, Index]]:
                    for i, y in self.meets(code, self.height, line // rows, line % rows):
                        for j, x in self.meets(code, self.width, y, column):
                            yield i * self.width.window + j, x

                for vectors in self.chunks(code):
                    self.pixel(code, line * columns + column, visits, vectors, *buffers)

    def chunks(self, code: Code) -> Iterator[Vectors]:
        """A loop over the channels, several vectors at a time so that their sums can overlap."""
        lanes, total = code.lanes, math.ceil(self.channels / code.lanes)
        count = next(n for n in range(self.machine.registers // 4, 0, -1) if total % n == 0)
        for first in code.range(0, self.channels, count * lanes):
            starts = [first + i * lanes for i in range(count)]
            yield [(j, self.channels - j if self.channels % lanes else None) for j in starts]

    def meets(
        self, code: Code, axis: Axis, outer: Index, at: Index
    ) -> Iterator[tuple[Index, Index]]:
        """A loop along one axis. The numbers count on from `outer`, that of the axes before."""
        if self.backward:
            at += axis.padding[0]
            low = code.maximum(at - axis.window + axis.stride, 0) // axis.stride
            high = code.minimum(code.maximum(at + axis.stride, 0) // axis.stride, axis.outputs)
            for output in code.range(low, high):
                yield at - output * axis.stride, outer * axis.outputs + output
        else:
            start, low, high = at * axis.stride - axis.padding[0], 0, axis.window
            if max(axis.padding) > 0:
                low, high = code.maximum(0 - start, 0), code.minimum(high, axis.size - start)
            for place in code.range(low, high):
                yield place, outer * axis.size + start + place

    def add_up(
        self,
        code: Code,
        target: Pointer,
        visits: Visits,
        vectors: Vectors,
        term: Callable[..., Value],
    ) -> None:
        totals = [Variable(code.constant(0)) for _ in vectors]
        for place, other in visits():
            for total, (j, left) in zip(totals, vectors, strict=True):
                total.set(total.get() + term(place, other, j, left))
        for total, (j, left) in zip(totals, vectors, strict=True):
            (target + j).store(total.get(), left)


@dataclasses.dataclass(frozen=True)
class Fold(Sliding):
    """Adds windows [N, H', W', h, w, C] back onto the pixels that they were copied from."""

    def pixel(
        self, code: Code, here: Index, visits: Visits, vectors: Vectors, *buffers: Any
    ) -> None:
        (windows, x), taps = buffers, self.height.window * self.width.window

        def term(place: Index, window: Index, j: Index, left: Index) -> Value:
            return (windows + (window * taps + place) * self.channels + j).load(left)

        self.add_up(code, x + here * self.channels, visits, vectors, term)


@dataclasses.dataclass(frozen=True)
class Maxima(Sliding):
    """Each window's maximum and, with `winners`, the first place that holds it, as a byte."""

    winners: bool = False

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [*super().results(), *[jax.ShapeDtypeStruct(self.shape, np.uint8)] * self.winners]

    def pixel(
        self, code: Code, here: Index, visits: Visits, vectors: Vectors, *buffers: Any
    ) -> None:
        def spread(place: Index) -> Value:
            return code.splat(code.integer(place).cast("trunc", "i32"), code.lanes)

        x, *results = buffers
        states = [(Variable(code.constant(-np.inf)), Variable(spread(0))) for _ in vectors]
        for place, other in visits():
            for (best, winner), (j, left) in zip(states, vectors, strict=True):
                value = (x + other * self.channels + j).load(left)
                wins = (value > best.get()) | value.differs(value)  # NaN must not be hidden.
                best.set(code.select(wins, value, best.get()))
                winner.set(code.select(wins, spread(place), winner.get()))
        for state, (j, left) in zip(states, vectors, strict=True):
            for result, variable in zip(results, state, strict=False):
                (result + here * self.channels + j).store(variable.get(), left)


@dataclasses.dataclass(frozen=True)
class Unpool(Sliding):
    """From the winners and the maxima's gradient: each pixel adds up the windows that it won."""

    def pixel(
        self, code: Code, here: Index, visits: Visits, vectors: Vectors, *buffers: Any
    ) -> None:
        winners, dy, dx = buffers

        def term(place: Index, window: Index, j: Index, left: Index) -> Value:
            mine = code.splat(code.integer(place).cast("trunc", "i32"), code.lanes)
            winner, gradient = ((a + window * self.channels + j).load(left) for a in (winners, dy))
            return code.select(winner.equals(mine), gradient, 0)

        self.add_up(code, dx + here * self.channels, visits, vectors, term)
