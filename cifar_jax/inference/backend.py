"""What views, ensembles and scores need from a trained model, whether JAX or ONNX runs it."""

import time
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from cifar_jax.data import Decoding
from cifar_jax.progress import Meter
from cifar_jax.transforms.views import view_set

CHUNK_PIXELS = 2**22
CHUNK_OUTPUTS = 2**23


class Backend(Protocol):
    @property
    def class_names(self) -> tuple[str, ...]: ...

    @property
    def decoding(self) -> Decoding:
        """How a picture becomes uint8 [S, S, 3]."""

    @property
    def input_size(self) -> int:
        """The side of the crop that the model looks at; S if that is the whole picture."""

    def probabilities(self, pixels: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """uint8 [N, S, S, 3], seen through each of `windows` [V, 4], to float32 [V, N, C]."""


def plain(backend: Backend, pixels: np.ndarray) -> np.ndarray:
    """uint8 [N, S, S, 3] to the probabilities [N, C] of the centre crop alone."""
    centre = view_set("plain", image_size=pixels.shape[1], crop=backend.input_size).windows
    return backend.probabilities(pixels, centre)[0]


def chunk_size(image_size: int, outputs_per_image: int = 1) -> int:
    """How many images to hold in memory at once: a power of two, like the batches."""
    room = min(CHUNK_PIXELS // image_size**2, CHUNK_OUTPUTS // outputs_per_image)
    return power_of_two_below(room)


def chunks(count: int, size: int) -> Iterator[np.ndarray]:
    """The numbers below `count`, `size` at a time."""
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def metered(chunks: Iterable[np.ndarray], total: int) -> Iterator[np.ndarray]:
    """Pass chunks of per-image results through, showing progress."""
    meter, done = Meter("images"), 0
    try:
        for chunk in chunks:
            done += len(chunk)
            meter.update(done, total, time.monotonic())
            yield chunk
    finally:
        meter.close()


def power_of_two_below(number: int) -> int:
    """The greatest that is at most `number`, and at least 1."""
    return 1 << (max(number, 1).bit_length() - 1)
