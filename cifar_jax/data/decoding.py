"""One image file to pixels, as a viewer shows it. Training and prediction both come here."""

import functools
import io
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from cifar_jax.data.listing import HEIC_SUFFIXES
from cifar_jax.errors import UserError

BACKGROUND = "white"


def decode(file: str | Path | bytes, image_size: int, name: str = "") -> np.ndarray:
    """uint8 [S,S,3] from an image's path, or from its bytes and a name to report it by."""
    with Image.open(file) as image:
        return np.asarray(fit(to_rgb(ImageOps.exif_transpose(image)), image_size))


def fit(image: Image.Image, size: int) -> Image.Image:
    """The resizing rule: cut out the largest central square, and scale it bicubically."""
    if image.size == (size, size):
        return image
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image.convert("RGB")
