"""The rule by which a picture of any size and depth becomes a square of 8-bit RGB."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from cifar_jax.config.settings import MAX_IMAGE_SIZE, SETTINGS, check
from cifar_jax.data import depth, opening
from cifar_jax.data.hashing import hash_pixels
from cifar_jax.errors import UserError

# A large JPEG decodes several times faster at 1/2, 1/4 or 1/8 scale. With this many times the
# final size left for the resize, the result is all but the same.
_DRAFT_MARGIN = 4


@dataclasses.dataclass(frozen=True)
class Decoding:
    """A run stores its rule, so that prediction sees pictures as training did."""

    image_size: int
    fit: str = SETTINGS["data.fit"].default  # stretch, pad or crop
    value_range: depth.ValueRange = None

    def __post_init__(self) -> None:
        check("data.fit", self.fit)
        if not 1 <= self.image_size <= MAX_IMAGE_SIZE:
            raise UserError(f"data.image_size is {self.image_size}. Use 1 to {MAX_IMAGE_SIZE}.")

    @classmethod
    def of(cls, rule: "int | Decoding") -> "Decoding":
        """A bare size stands for the default rule at that size."""
        return rule if isinstance(rule, Decoding) else cls(int(rule))

    @classmethod
    def format_1(cls, image_size: int) -> "Decoding":
        """The rule of run folders of format 1: the central square, and the top 8 of 16 bits."""
        return cls(image_size, "crop", depth.FORMAT_1)

    @property
    def is_format_1(self) -> bool:
        return self.value_range == depth.FORMAT_1

    def to_json(self) -> dict[str, Any]:
        bounds = self.value_range
        return {**vars(self), "value_range": list(bounds) if isinstance(bounds, tuple) else bounds}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Decoding":
        bounds = fields["value_range"]
        bounds = tuple(bounds) if isinstance(bounds, list) else bounds
        return cls(fields["image_size"], fields["fit"], bounds)


class Picture(NamedTuple):
    """An image that is square already, but still has all its bits."""

    pixels: np.ndarray  # uint8 [S,S,3], or float32 [S,S,1|3] if it is deep
    extent: np.ndarray | None  # of a deep image's values
    hash: int  # 0 unless it was asked for

    def to_8_bits(self, value_range: depth.ValueRange) -> np.ndarray:
        """uint8 [S,S,3]."""
        if self.extent is None:
            return self.pixels
        scaled = depth.to_8_bits(self.pixels, self.extent, value_range)
        return np.broadcast_to(scaled, (*scaled.shape[:2], 3))


def decode(item: opening.ImageLike, rule: Decoding, *, hashed: bool = False) -> Picture:
    """Training and prediction both come here, with files, Pillow images and arrays alike."""
    opened = opening.open_image(item, at_least=rule.image_size * _DRAFT_MARGIN)
    digest = 0
    if hashed:  # Always at full size, or the hash would depend on the rule.
        digest = hash_pixels((opening.open_image(item) if opened.reduced else opened).values())
    if opened.revealed and rule.is_format_1:
        opened = opening.Opened(Image.new("RGB", opened.image.size, opening.BACKGROUND))
    if opened.deep is None or rule.is_format_1:
        image = opening.to_srgb(_resize(opened.image, rule), opened.profile)
        return Picture(_pad(np.asarray(image), rule.image_size, 0), None, digest)
    planes = [_resize(Image.fromarray(plane), rule) for plane in opened.deep.transpose(2, 0, 1)]
    pixels = _pad(np.dstack([np.asarray(plane) for plane in planes]), rule.image_size, np.nan)
    return Picture(pixels, depth.extent(opened.deep), digest)


def _resize(image: Image.Image, rule: Decoding) -> Image.Image:
    width = height = rule.image_size
    if rule.fit == "pad":
        width, height = (max(1, round(side * width / max(image.size))) for side in image.size)
    if image.size == (width, height):
        return image
    if rule.fit == "crop":
        return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _pad(pixels: np.ndarray, size: int, fill: float) -> np.ndarray:
    """[H,W,C] in the middle of [size,size,C]."""
    if pixels.shape[:2] == (size, size):
        return pixels
    margins = [((size - side) // 2, (size - side + 1) // 2) for side in pixels.shape[:2]]
    return np.pad(pixels, [*margins, (0, 0)], constant_values=fill)
