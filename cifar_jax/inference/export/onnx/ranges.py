"""What a graph's tensors hold on real images, and the 256 levels that suit each best."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cifar_jax.inference.export.onnx.graph import Node, size_of_one, to_model
from cifar_jax.inference.export.onnx.layout import channels_first
from cifar_jax.inference.onnx_file import start_session

NUMBERS_AT_ONCE = 2**23
# The histograms have a bin for each value of a float32's upper 16 bits, so they need no limits.
BINS = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
SHARES = 0.85 ** np.arange(16)  # of a tensor's extreme value, at which clipping is tried


class Levels(NamedTuple):
    """A uint8 `n` stands for `(n - zero) * step`."""

    step: np.ndarray
    zero: np.ndarray

    @classmethod
    def spanning(cls, low: float, high: float) -> "Levels":
        """These always hold zero exactly, which padding and ReLU need."""
        low, high = min(low, 0), max(high, 0)
        step = max((high - low) / 255, 1e-12)
        return cls(np.array(step, np.float32), np.array(round(-low / step), np.uint8))

    def round(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values / self.step).clip(-int(self.zero), 255 - int(self.zero)) * self.step


class Range(NamedTuple):
    low: np.ndarray  # float32 [C], for each channel
    high: np.ndarray  # likewise
    counts: np.ndarray  # int [65536], of all values in each of BINS
    samples: tuple[np.ndarray, ...]  # float32 [n, C]: a few places of each image

    @classmethod
    def of(cls, array: np.ndarray) -> "Range":
        rows = array.reshape(-1, array.shape[-1])
        counts = np.bincount(rows.view(np.uint32).ravel() >> 16, minlength=len(BINS))
        random = np.random.default_rng(counts.max())
        places = random.choice(len(rows), min(2 * len(array), len(rows)), replace=False)
        return cls(rows.min(0), rows.max(0), counts, (rows[places],))

    def joined(self, other: "Range") -> "Range":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Range(low, high, self.counts + other.counts, self.samples + other.samples)

    def best_levels(self, then: Callable[[np.ndarray], np.ndarray]) -> Levels:
        """The levels of least squared error after the function `then`.

        Clipping a few rare values leaves finer steps for all the others.
        """
        filled = np.flatnonzero(self.counts)
        values, counts = BINS[filled], self.counts[filled]
        exact = then(values)

        def error(levels: Levels) -> float:
            return float(np.square(then(levels.round(values)) - exact) @ counts)

        lows, highs = ({*end * SHARES} for end in (min(self.low.min(), 0), max(self.high.max(), 0)))
        tried = itertools.product(sorted(lows), sorted(highs))
        return min(itertools.starmap(Levels.spanning, tried), key=error)


def measure(tensors: Sequence[Node], pixels: np.ndarray) -> dict[Node, Range]:
    """The range of each float32 tensor [..., C] over the images uint8 [N, S, S, 3]."""
    together = channels_first(Node("Outputs", list(tensors), (), np.dtype(np.float32)))
    outputs = {f"tensor_{number}": node for number, node in enumerate(together.inputs)}
    session = start_session(to_model(outputs).SerializeToString())
    batch = max(1, NUMBERS_AT_ONCE // sum(map(size_of_one, tensors)))
    batches = (
        list(map(Range.of, session.run(None, {"pixels": pixels[start : start + batch]})))
        for start in range(0, len(pixels), batch)
    )
    ranges = functools.reduce(lambda a, b: list(map(Range.joined, a, b)), batches)
    return dict(zip(tensors, ranges, strict=True))
