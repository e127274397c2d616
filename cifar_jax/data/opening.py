"""A file, a Pillow image or an array, as a viewer shows it: upright, opaque, at its own size."""

import contextlib
import dataclasses
import functools
import io
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from cifar_jax.data.depth import without_gaps
from cifar_jax.errors import UserError

MAX_PIXELS = 250_000_000  # The largest phone cameras give 200 million.
BACKGROUND = "white"
# Pillow knows more, but hands some of them (PostScript) to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF", "JPEG2000", "TGA")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_MAX_PNG_TEXT = 2**28  # Pillow's own limit, 1 MB, is less than editors write.
# Pillow names a layout like RGB;16B. These are its byte orders for 16 bits, and their opposites.
_OTHER_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_BITS_TAG, _PLANAR_TAG = 258, 284  # of a TIFF


@dataclasses.dataclass(frozen=True)
class Encoded:
    """An image file's bytes, and the name to report it by."""

    name: str
    data: bytes

    def __str__(self) -> str:
        return self.name


ImageFile = str | os.PathLike | Encoded
ImageLike = ImageFile | Image.Image | np.ndarray


class Opened(NamedTuple):
    image: Image.Image  # 8 bits, in grey, RGB or CMYK
    deep: np.ndarray | None = None  # float32 [H,W,1|3], if it has more than 8 bits
    profile: bytes | None = None
    reduced: bool = False  # whether it was decoded at less than its size
    revealed: bool = False  # whether `image` shows what is invisible on the background

    def values(self) -> np.ndarray:
        """[H,W,1|3], with all their bits."""
        if self.deep is not None:
            return self.deep
        return np.asarray(self.image if self.image.mode == "RGB" else self.image.convert("RGB"))


def open_image(item: ImageLike, at_least: int | None = None) -> Opened:
    """With `at_least`, a JPEG may be decoded at a reduced scale that leaves that many pixels."""
    if isinstance(item, np.ndarray):
        return _open_array(item)
    if isinstance(item, Image.Image):
        return _as_viewed(item.copy())
    try:
        data = item.data if isinstance(item, Encoded) else Path(item).expanduser().read_bytes()
    except FileNotFoundError as error:
        raise UserError(f"{item} is missing. Restore it, or check the path.") from error
    image = _identify(data, str(item))
    if image.format == "PNG":
        image.verify()  # Decoding alone skips the pixels' checksums. This uses the image up.
        image = _identify(data, str(item))
        if "transparency" in image.info:
            _rescale_colour_key(image, bit_depth=data[24])
    may_be_16_bit = image.format == "TIFF" or (image.format == "PNG" and data[24] == 16)
    low_bytes = _low_bytes(data, str(item)) if may_be_16_bit and "RGB" in image.mode else None
    size = image.size
    if at_least:
        image.draft(None, (at_least, at_least))
    reduced = image.size != size
    opened = _as_viewed(image)._replace(reduced=reduced)
    if low_bytes is None:
        return opened
    return opened._replace(deep=opened.values() * np.float32(256) + low_bytes)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := _srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_viewed(image: Image.Image) -> Opened:
    image.load()
    with contextlib.suppress(Exception):  # Viewers show a photo whose EXIF block is damaged.
        ImageOps.exif_transpose(image, in_place=True)
    profile, deep = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        values, key = np.asarray(image), image.info.get("transparency")
        image = _top_8_bits(values)
        if key is None:
            deep = without_gaps(values.astype(np.float32))[..., None]
        else:
            image.putalpha(Image.fromarray(values != key))
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        layer = image.convert("RGBA")
        image = Image.alpha_composite(backdrop, layer)
        if _is_flat(image.convert("RGB")):
            # A white icon on nothing is drawn in black. Alpha that hides every pixel is unused.
            alpha = layer.getchannel("A")
            hidden = (ImageOps.invert(alpha) if alpha.getbbox() else layer).convert("RGB")
            if not _is_flat(hidden):
                return Opened(hidden, revealed=True)
    image = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
    return Opened(image, deep, profile)


def _is_flat(image: Image.Image) -> bool:
    return image.getcolors(1) is not None


def _open_array(pixels: np.ndarray) -> Opened:
    """[H,W] or [H,W,1|3|4], of any numeric type."""
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype in (np.uint8, bool):
        return _as_viewed(Image.fromarray(pixels))
    deep = without_gaps(np.atleast_3d(pixels).astype(np.float32))
    if deep.shape[2] == 4:
        deep, alpha = deep[..., :3], deep[..., 3:]
        if (white := alpha.max()) > alpha.min():
            deep = deep * alpha / white + white - alpha
    return Opened(_top_8_bits(pixels[..., :3] if pixels.ndim == 3 else pixels), deep)


def _top_8_bits(values: np.ndarray) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    if values.dtype.kind == "f":
        finite = np.nan_to_num(values)
        scaled = np.rint(finite * (255 if finite.max() <= 1 else 1))
    else:
        scaled = values >> 8
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def _low_bytes(data: bytes, name: str) -> np.ndarray | None:
    """uint8 [H,W,3]: the half of 16-bit colour that Pillow drops, read in the other byte order.

    A colour profile or transparency marks a picture for viewing, whose top half suffices.
    """
    image: Any = _identify(data, name)
    tags = getattr(image, "tag_v2", {})
    if tags.get(_PLANAR_TAG) == 2 and 16 in tags.get(_BITS_TAG, ()):
        raise UserError(f"{name} has 16-bit colour in separate planes. Save it interleaved.")
    tiles = [t if isinstance(t.args, tuple) else t._replace(args=(t.args,)) for t in image.tile]
    bands, _, order = tiles[0].args[0].partition(";")
    for_viewing = image.info.get("icc_profile") or "transparency" in image.info
    if bands not in ("RGB", "RGBA") or order not in _OTHER_ORDER or for_viewing:
        return None
    if bands == "RGBA" and _identify(data, name).getchannel("A").getextrema() != (255, 255):
        return None
    swapped = f"{bands};{_OTHER_ORDER[order]}"
    image.tile = [tile._replace(args=(swapped, *tile.args[1:])) for tile in tiles]
    return _as_viewed(image).values()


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
    from PIL import PngImagePlugin

    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # It refuses an image at twice this number.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_PNG_TEXT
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


@functools.lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> Any:
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:  # Viewers ignore a damaged or unfitting profile too.
        return None
