"""What a graph's tensors hold on real images, from which int8 takes its scales."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cifar_jax.inference.export.onnx.graph import Node, size_of_one, to_model
from cifar_jax.inference.export.onnx.layout import channels_first
from cifar_jax.inference.onnx_file import start_session

NUMBERS_AT_ONCE = 2**24


class Range(NamedTuple):
    """Each is float32 [C], with one value for each channel."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    def shifted(self, centre: np.ndarray, divisor: np.ndarray) -> "Range":
        """The range of `(x - centre) / divisor`."""
        return Range(*((x - centre) / divisor for x in self))


def measure(tensors: Sequence[Node], pixels: np.ndarray) -> dict[Node, Range]:
    """The range of each tensor [..., C] over the images uint8 [N, S, S, 3]."""
    together = channels_first(Node("Outputs", list(tensors), (), np.dtype(np.float32)))
    outputs = {f"tensor_{number}": node for number, node in enumerate(together.inputs)}
    session = start_session(to_model(outputs).SerializeToString())
    batch = max(1, NUMBERS_AT_ONCE // sum(map(size_of_one, tensors)))
    parts = [
        [_range(array) for array in session.run(None, {"pixels": images})]
        for images in np.array_split(pixels, max(1, len(pixels) // batch))
    ]
    ranges = {}
    for tensor, batches in zip(tensors, zip(*parts, strict=True), strict=True):
        low, high, mean = np.swapaxes(batches, 0, 1)
        ranges[tensor] = Range(low.min(0), high.max(0), mean.mean(0))
    return ranges


def _range(array: np.ndarray) -> Range:
    rows = array.reshape(-1, array.shape[-1])
    return Range(rows.min(0), rows.max(0), rows.mean(0))
