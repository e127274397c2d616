"""Batches of square RGB images, from a caller's array or from files."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.data.workers import parallel_map, worker_count
from cifar_jax.errors import UserError

CHUNK_BYTES = 16 * 2**20
MAX_PIXELS = 250_000_000  # The largest phone cameras give 200 million.
_SERIAL_SECONDS = 0.3  # About what it costs to start worker processes.
_JOB_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Encoded:
    """An image file's bytes, and the name to report it by."""

    name: str
    data: bytes

    def __str__(self) -> str:
        return self.name


ImageFile = str | Path | Encoded


def chunk_length(image_size: int) -> int:
    """How many images of this size to hold in memory at a time."""
    return max(1, CHUNK_BYTES // (3 * image_size**2))


def check_images(dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if dtype != np.uint8:
        raise UserError(
            f"Images must be uint8, from 0 to 255, not {dtype}. Convert them without normalising."
        )
    grey = len(shape) == 3 and shape[-1] not in (1, 3, 4)  # Else it is surely one lone image.
    with_channels = len(shape) == 4 and shape[-1] in (1, 3, 4)
    if not (grey or with_channels) or 0 in shape[1:]:
        raise UserError(
            f"Images must have the shape [N,H,W,3], [N,H,W,1], [N,H,W,4] or [N,H,W], not "
            f"{list(shape)}. Put channels last, and pass a single image as image[None]."
        )
    if shape[1] * shape[2] > MAX_PIXELS:
        raise UserError(
            f"An image has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
        )


def fit_images(images: Any, image_size: int) -> np.ndarray:
    """uint8 [N,H,W] or [N,H,W,1|3|4] to uint8 [N,S,S,3], by the rule that files follow."""
    try:
        images = np.asarray(images)
    except ValueError as error:
        raise UserError("The images differ in size. Pass one size at a time.") from error
    check_images(images.dtype, images.shape)
    if images.ndim == 3:
        images = images[..., None]
    if images.shape[-1] == 1:
        images = images.repeat(3, axis=-1)
    if images.shape[1:] == (image_size, image_size, 3):
        return np.ascontiguousarray(images)

    from PIL import Image

    from cifar_jax.data.decoding import fit, flatten

    fitted = np.empty((len(images), image_size, image_size, 3), np.uint8)
    for row, image in enumerate(images):
        fitted[row] = np.asarray(fit(flatten(Image.fromarray(image)), image_size))
    return fitted


def read_images(paths: Iterable[ImageFile], image_size: int, chunk: int) -> Iterator[np.ndarray]:
    """Decode files in parallel. Yields uint8 [chunk,S,S,3] in order; the last may be shorter."""
    images = itertools.chain.from_iterable(_decode_all(iter(paths), image_size))
    for batch in _batched(images, chunk):
        yield np.array(batch)


def _decode_all(files: Iterator[ImageFile], image_size: int) -> Iterator[np.ndarray]:
    """Start in this process, which is all that a few files need, and learn how slow they are."""
    from cifar_jax.data.decoding import decode

    count, seconds = 0, 0.0
    for few in _batched(files, 4):
        start = time.perf_counter()
        images = decode(few, image_size)
        count, seconds = count + len(few), seconds + time.perf_counter() - start
        yield images
        if seconds > _SERIAL_SECONDS and worker_count() > 1:
            break
    if following := list(itertools.islice(files, 1)):
        length = min(1 + int(_JOB_SECONDS * count / seconds), chunk_length(image_size) // 4 + 1)
        jobs = _batched(itertools.chain(following, files), length)
        yield from parallel_map(functools.partial(decode, image_size=image_size), jobs)


def _batched(items: Iterator, length: int) -> Iterator[list]:
    while batch := list(itertools.islice(items, length)):
        yield batch
