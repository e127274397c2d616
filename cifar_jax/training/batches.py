"""Which examples each step sees, and how their pixels reach the devices."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from cifar_jax.data import Split
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.parallel import Devices
from cifar_jax.training.keys import Stream, stream_key

NOISE = -1  # in place of an image's number


class Batch(NamedTuple):
    """Arrays whose leading axes are [local devices, steps, microbatches, rows]."""

    images: Any  # uint8 [..., S, S, 3]
    labels: Any  # NEGATIVE for an example of no class
    index: Any  # the image's number: training images first, then extra ones
    view: Any
    weights: Any  # float32: 1, or 0 for the padding that evens out devices and microbatches

    @property
    def is_noise(self) -> Any:
        return self.index == NOISE


@dataclass(frozen=True)
class Order:
    """The examples of every step: a pure function of seed and epoch, whatever the devices.

    An epoch visits each view of each training image. Its last batch is filled up with the epoch's
    first examples, since a batch of one or two would give BatchNorm and the optimizer a jolt.
    """

    seed: int
    images: int
    views: int
    requested_batch_size: int
    extra_images: int = 0
    extra_slots: int = 0
    noise_slots: int = 0

    @property
    def own_slots(self) -> int:
        room = self.requested_batch_size - self.extra_slots - self.noise_slots
        return min(room, self.images * self.views)

    @property
    def batch_size(self) -> int:
        return self.own_slots + self.extra_slots + self.noise_slots

    @property
    def steps(self) -> int:
        return math.ceil(self.images * self.views / self.own_slots)

    def epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Image numbers and view numbers, each int32 [steps, batch_size]."""

        def dealt(stream: Stream, images: int, slots: int) -> np.ndarray:
            if not slots:
                return np.zeros((self.steps, 0), np.int32)
            shuffled = _permutation(self.seed, int(stream), epoch, images * self.views)
            return np.resize(np.asarray(shuffled), (self.steps, slots))

        own = dealt(Stream.ORDER, self.images, self.own_slots)
        extra = dealt(Stream.EXTRA_ORDER, self.extra_images, self.extra_slots)
        noise = np.zeros((self.steps, self.noise_slots), np.int32)
        index = np.hstack([own // self.views, self.images + extra // self.views, noise + NOISE])
        return index, np.hstack([own, extra, noise]) % self.views


@functools.partial(jax.jit, static_argnums=3)
def _permutation(seed: int, stream: int, epoch: int, count: int) -> jax.Array:
    return jax.random.permutation(stream_key(seed, stream, epoch), count)


class Feed:
    """Turns image numbers into batches.

    A resident feed keeps the pixels on every device and gathers there. A streaming one reads this
    host's rows from the memory map; as the loop runs ahead of the devices, that is a prefetch.
    """

    def __init__(
        self, splits: list[Split], devices: Devices, *, microbatches: int, kind: str
    ) -> None:
        self.splits, self.devices, self.microbatches = splits, devices, microbatches
        self.labels = np.concatenate([split.labels for split in splits])
        self.image_shape = (splits[0].image_size, splits[0].image_size, 3)
        fits = len(self.labels) * math.prod(self.image_shape) <= devices.resident_bytes()
        self.resident = kind == "resident" or (kind == "auto" and fits and devices == devices.local)
        if self.resident:
            self._pixels = devices.replicate(self._read(np.arange(len(self.labels))))

    def stack(self, index: np.ndarray, view: np.ndarray) -> Batch:
        """This host's share of several steps, from numbers of shape [steps, batch_size]."""
        index, view, weights = map(self._deal, (index, view, np.ones(index.shape, np.float32)))
        rows = np.maximum(index, 0)
        images = _gather(self.devices)(rows, self._pixels) if self.resident else self._read(rows)
        labels = np.where(index == NOISE, NEGATIVE, self.labels[rows])
        return Batch(images, labels, index, view, weights)

    def _deal(self, values: np.ndarray) -> np.ndarray:
        """[steps, batch_size] to a batch's leading axes, padded with zeros."""
        # Microbatches are cut before devices, so BatchNorm sees the same ones on any device count.
        pieces = np.array_split(values, self.microbatches, axis=1)
        even = np.zeros((len(values), self.microbatches, pieces[0].shape[1]), values.dtype)
        for position, piece in enumerate(pieces):
            even[:, position, : piece.shape[1]] = piece
        return self.devices.split(even)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        own, *extra = self.splits
        images = own.take(np.minimum(rows, len(own) - 1).ravel()).reshape(
            *rows.shape, *self.image_shape
        )
        if extra:
            images[rows >= len(own)] = extra[0].take(rows[rows >= len(own)] - len(own))
        return images


@functools.cache
def _gather(devices: Devices) -> Any:
    return devices.map(lambda rows, pixels: pixels[rows], split_output=True)
