"""Batches of square RGB images, from a caller's array or from files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.errors import UserError

CHUNK_BYTES = 16 * 2**20
MAX_PIXELS = 250_000_000  # The largest phone cameras give 200 million.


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
    check_pixel_count("An image", shape[2], shape[1])


def check_pixel_count(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(
            f"{name} has {width}x{height} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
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

    from cifar_jax.data.decoding import fit, to_rgb

    fitted = np.empty((len(images), image_size, image_size, 3), np.uint8)
    for row, image in enumerate(images):
        fitted[row] = fit(to_rgb(Image.fromarray(image)), image_size)
    return fitted


def read_images(paths: Sequence[str | Path], image_size: int, chunk: int) -> Iterator[np.ndarray]:
    """Decode files in parallel. Yields uint8 [chunk,S,S,3] in order; the last may be shorter."""
    from cifar_jax.data.decoding import decode

    for start in range(0, len(paths), chunk):
        yield np.stack([decode(path, image_size) for path in paths[start : start + chunk]])
