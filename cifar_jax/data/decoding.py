"""One image file to pixels, as a viewer shows it. Training and prediction both come here."""

import contextlib
import functools
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cifar_jax.data.archives import reading
from cifar_jax.data.images import MAX_PIXELS, Encoded, ImageFile
from cifar_jax.errors import UserError

BACKGROUND = "white"
# Pillow knows more, but hands some of them (PostScript) to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF", "JPEG2000", "TGA")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
# A large JPEG decodes several times faster at 1/2, 1/4 or 1/8 scale. With this many times the
# final size left for the resize, the result is all but the same.
_DRAFT_MARGIN = 4


def decode(files: Sequence[ImageFile], image_size: int) -> np.ndarray:
    """uint8 [N,S,S,3]. The first file that cannot be read is named in a UserError."""
    images = np.empty((len(files), image_size, image_size, 3), np.uint8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # Odd metadata, and large images.
        for row, file in enumerate(files):
            with reading(str(file)):
                images[row] = np.asarray(_decode(file, image_size))
    return images


def fit(image: Image.Image, size: int) -> Image.Image:
    """The resizing rule: cut out the largest central square, and scale it bicubically."""
    if image.size == (size, size):
        return image
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def flatten(image: Image.Image) -> Image.Image:
    """An opaque 8-bit image, in grey, RGB or CMYK."""
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _decode(file: ImageFile, size: int) -> Image.Image:
    image = _open(file)
    image.draft(None, (size * _DRAFT_MARGIN, size * _DRAFT_MARGIN))
    image.load()
    with contextlib.suppress(Exception):  # Viewers show a photo whose EXIF block is damaged.
        ImageOps.exif_transpose(image, in_place=True)
    return _to_srgb(fit(flatten(image), size), image.info.get("icc_profile"))


def _open(file: ImageFile) -> Image.Image:
    data = file.data if isinstance(file, Encoded) else Path(file).read_bytes()
    image = _identify(data, str(file))
    if image.format == "PNG":
        image.verify()  # Decoding alone skips the pixels' checksums. This uses the image up.
        image = _identify(data, str(file))
        if "transparency" in image.info:
            _rescale_colour_key(image, bit_depth=data[24])
    return image


def _identify(data: bytes, name: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_formats())
    except Image.DecompressionBombError as error:
        raise UserError(
            f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
        ) from error
    except Image.UnidentifiedImageError as error:
        if data[4:12] in _HEIC_BRANDS and "HEIF" not in _formats():
            raise UserError(
                f"{name} is a HEIC photo. To read those: pip install 'cifar-jax[heic]'"
            ) from error
        raise UserError(f"{name} is not a readable image. Replace or remove it.") from error


@functools.cache
def _formats() -> tuple[str, ...]:
    """Set Pillow up, and give the formats that it can read here."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # It refuses an image at twice this number.
    Image.init()
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _rescale_colour_key(png: Image.Image, bit_depth: int) -> None:
    """Pillow brings these pixels to 8 bits, but not the colour that stands for transparent."""
    key = png.info["transparency"]
    if png.mode == "L" and key < 2**bit_depth:
        png.info["transparency"] = key * 255 // (2**bit_depth - 1)
    elif png.mode == "RGB" and bit_depth == 16:
        png.info["transparency"] = tuple(value >> 8 for value in key)


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(grey)
    if grey.mode == "F":
        scaled = np.rint(np.nan_to_num(values) * (255 if np.nanmax(values) <= 1 else 1))
    else:
        scaled = values >> 8
    image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    if "transparency" in grey.info:
        image.putalpha(Image.fromarray(values != grey.info["transparency"]))
    return image


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := _srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> Any:
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:  # Viewers ignore a damaged or unfitting profile too.
        return None
