"""Batches of square RGB images, from files, Pillow images or arrays."""

import functools
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cifar_jax.data.archives import reading
from cifar_jax.data.decoding import Decoding, Picture, decode
from cifar_jax.data.opening import MAX_PIXELS, Encoded, ImageFile, ImageLike
from cifar_jax.data.workers import parallel_map, worker_count
from cifar_jax.errors import UserError

__all__ = ["Encoded"]

CHUNK_BYTES = 16 * 2**20
_SERIAL_SECONDS = 0.3  # About what it costs to start worker processes.
_JOB_SECONDS = 0.05


class Unreadable(NamedTuple):
    position: int  # among the images that were given
    name: str
    message: str  # names the file, the cause and the remedy
    split: str = ""  # These two are known for a dataset's images only.
    label: int = -1


class UnreadableImages(UserError):
    def __init__(self, files: Sequence[Unreadable], remedy: str = "") -> None:
        lines = [file.message for file in files]
        if len(lines) > 1:
            lines = [f"{len(lines):,} images cannot be read:", *(f"  {line}" for line in lines)]
        super().__init__("\n".join([*lines, remedy]).rstrip())


def fit_images(images: Any, image_size: int | Decoding) -> np.ndarray:
    """uint8 [N,S,S,3], from an array [N,H,W] or [N,H,W,1|3|4], or from a list of images.

    A list may mix paths, Pillow images and arrays, of any sizes.
    """
    rule, images = Decoding.of(image_size), as_batch(images)
    if is_fitted(images, rule):
        return np.ascontiguousarray(images)
    fitted = np.empty((len(images), rule.image_size, rule.image_size, 3), np.uint8)
    for row, pixels in enumerate(_read(images, rule, None)):
        fitted[row] = pixels
    return fitted


def read_images(
    paths: Iterable[ImageLike],
    image_size: int | Decoding,
    chunk: int,
    *,
    skipped: list[Unreadable] | None = None,
) -> Iterator[np.ndarray]:
    """Decode in parallel. Yields uint8 [chunk,S,S,3] in order; the last may be shorter.

    Unreadable files are left out and added to `skipped`. Without that list, one error names all.
    """
    for batch in _batched(_read(paths, Decoding.of(image_size), skipped), chunk):
        yield np.array(batch)


def chunk_length(image_size: int) -> int:
    """How many images of this size to hold in memory at a time."""
    return max(1, CHUNK_BYTES // (3 * image_size**2))


def as_batch(images: Any) -> np.ndarray | list[ImageLike]:
    """What a caller gave as images, checked: one array of them all, or a list."""
    if isinstance(images, ImageFile | Image.Image):
        return [images]
    if hasattr(images, "shape") or not isinstance(images, Iterable):
        images = np.asarray(images)
        if images.ndim != 1 or images.dtype.kind not in "OU":  # Else it is a column of paths.
            check_images(images.dtype, images.shape)
            return images
    return [_as_image(image) for image in images]


def is_fitted(images: Any, rule: Decoding) -> bool:
    """Whether decoding would change nothing."""
    shape = (rule.image_size, rule.image_size, 3)
    return isinstance(images, np.ndarray) and (images.dtype, images.shape[1:]) == (np.uint8, shape)


def check_images(dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if dtype.kind not in "buif":
        raise UserError(f"Images must be numbers, such as uint8 from 0 to 255, not {dtype}.")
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


def decode_all(
    images: Iterable[ImageLike], rule: Decoding, *, hashed: bool = False
) -> Iterator[Picture | str]:
    """Each image's picture or, where it cannot be read, the message that says why.

    It starts in this process, which is all that a few files need, and learns how slow they are.
    """
    images = iter(images)
    job = functools.partial(_decode_some, rule=rule, hashed=hashed)
    count, seconds = 0, 0.0
    for few in _batched(images, 4):
        start = time.perf_counter()
        pictures = job(few)
        count, seconds = count + len(few), seconds + time.perf_counter() - start
        yield from pictures
        if seconds > _SERIAL_SECONDS and worker_count() > 1 and isinstance(few[0], ImageFile):
            break
    if following := list(itertools.islice(images, 1)):
        most = chunk_length(rule.image_size) // 4 + 1
        length = min(1 + int(_JOB_SECONDS * count / seconds), most)
        for pictures in parallel_map(job, _batched(itertools.chain(following, images), length)):
            yield from pictures


def name_of(image: ImageLike) -> str:
    if isinstance(image, ImageFile):
        return str(image)
    return getattr(image, "filename", "") or "an image in memory"


def _as_image(image: Any) -> ImageLike:
    if isinstance(image, ImageFile | Image.Image):
        return image
    pixels = np.asarray(image)
    check_images(pixels.dtype, (1, *pixels.shape, *[1] * (pixels.ndim == 2)))
    return pixels


def _read(
    images: Iterable[ImageLike], rule: Decoding, skipped: list[Unreadable] | None
) -> Iterator[np.ndarray]:
    refused: list[Unreadable] = []
    images, ahead = itertools.tee(map(_as_image, images))
    for position, (image, picture) in enumerate(zip(images, decode_all(ahead, rule), strict=True)):
        if isinstance(picture, str):
            file = Unreadable(position, name_of(image), picture)
            (refused if skipped is None else skipped).append(file)
        elif not refused:  # After the first, the rest are read only to name them all.
            _refuse_unknown_range(image, rule)
            yield picture.to_8_bits(rule.value_range)
    if refused:
        raise UnreadableImages(refused)


def _refuse_unknown_range(image: ImageLike, rule: Decoding) -> None:
    """An array of floats may be normalised already, which would silently give wrong answers."""
    is_deep_array = isinstance(image, np.ndarray) and image.dtype not in (np.uint8, bool)
    if is_deep_array and not isinstance(rule.value_range, tuple):
        raise UserError(
            f"Images must be uint8, from 0 to 255, not {np.asarray(image).dtype}. "
            "Convert them without normalising."
        )


def _decode_some(images: list[ImageLike], rule: Decoding, hashed: bool) -> list[Picture | str]:
    pictures: list[Picture | str] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # Odd metadata, and large images.
        for image in images:
            try:
                with reading(name_of(image)):
                    pictures.append(decode(image, rule, hashed=hashed))
            except UserError as error:
                if isinstance(error.__cause__, MemoryError):  # That is no fault of the file's.
                    raise UserError(f"Memory ran out at {name_of(image)}. Free some.") from error
                pictures.append(str(error))
    return pictures


def _batched(items: Iterator, length: int) -> Iterator[list]:
    while batch := list(itertools.islice(items, length)):
        yield batch
