"""Deep images, those of more than 8 bits, and the one range that brings a set of them to 8.

The file's type does not tell the range: a 16-bit TIFF may hold 12 bits, or 8, or Hounsfield units.
"""

import dataclasses
from typing import Literal

import numpy as np

from cifar_jax.errors import UserError

FORMAT_1: Literal["format-1"] = "format-1"
# The values that become 0 and 255. None if no training image was deep.
ValueRange = tuple[float, float] | Literal["format-1"] | None

_USUAL_WHITES = (1.0, 255.0, 4095.0, 65535.0)
_OUTLYING_VALUES = 0.001  # the share of an image's values, at either end
_OUTLYING_IMAGES = 0.02  # the share of a set's images, at either end
_NO_DATA = 1e30  # Maps mark gaps with the largest float.


def without_gaps(values: np.ndarray) -> np.ndarray:
    """float32 values, with the darkest one in place of NaN and the like."""
    known = np.abs(values) < _NO_DATA
    return np.where(known, values, values[known].min() if known.any() else 0)


def extent(values: np.ndarray) -> np.ndarray:
    """[4]: an image's least value, the bounds of all but its outliers, and its greatest value."""
    least, greatest = values.min(), values.max()
    # Either may be a marker that fills a large area, such as -9999 around a scan.
    inner = values[(values > least) & (values < greatest)]
    bulk = inner if inner.size > values.size / 10 and np.ptp(inner) else values
    low, high = np.quantile(bulk, [_OUTLYING_VALUES, 1 - _OUTLYING_VALUES], method="nearest")
    return np.array([least, low, high, greatest], np.float32)


def fit_range(extents: np.ndarray) -> tuple[float, float]:
    """The range for images with these `extents` [N,4]: from their least value to their greatest."""
    least, greatest = extents.min(), extents.max()
    low = np.quantile(extents[:, 1], _OUTLYING_IMAGES, method="nearest")
    high = np.quantile(extents[:, 2], 1 - _OUTLYING_IMAGES, method="nearest")
    if margin := high - low:  # A few outliers must not squeeze all the rest into one level.
        least, greatest = max(least, low - margin), min(greatest, high + margin)
    # A usual range is taken if it loses little, so that a picture and its 8-bit copy agree.
    eight_bit = greatest > 1 and np.array_equal(extents, np.rint(extents))
    for white in _USUAL_WHITES:
        loses_little = greatest - least >= white / 2 or (white == 255 and eight_bit)
        if least >= 0 and greatest <= white and loses_little:
            return 0.0, white
    return float(least), float(greatest if greatest > least else least + 1)


def to_8_bits(values: np.ndarray, its_extent: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """One image's float32 [S,S,1|3] to uint8. NaN, which marks padding, becomes black."""
    black, white = value_range if isinstance(value_range, tuple) else _usual_range(its_extent)
    scaled = (values - np.float32(black)) * np.float32(255 / (white - black))
    return np.rint(np.fmin(np.fmax(scaled, 0), 255)).astype(np.uint8)


def _usual_range(its_extent: np.ndarray) -> tuple[float, float]:
    """For a deep image among 8-bit ones: the narrowest usual range that holds it."""
    least, low, high, greatest = its_extent
    for white in _USUAL_WHITES:
        if low >= 0 and high <= white:
            return 0.0, white
    raise UserError(
        f"An image has values from {least:g} to {greatest:g}, but the training images had 8 bits. "
        "Convert it to uint8, from 0 to 255, without normalising."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class DeepPixels:
    """A dataset's deep images, resized but not yet scaled: the range is fitted after the split."""

    planes: np.ndarray  # float32 [P,S,S]
    spans: np.ndarray  # int64 [M,2], each row's first plane and the one past its last
    extents: np.ndarray  # float32 [M,4]
    value_range: ValueRange = None

    def with_range(self, value_range: ValueRange) -> "DeepPixels":
        return dataclasses.replace(self, value_range=value_range)

    def fit(self, rows: np.ndarray) -> ValueRange:
        rows = rows[self._is_deep(rows)]
        return fit_range(self.extents[rows]) if len(rows) else None

    def fill(self, images: np.ndarray, rows: np.ndarray) -> None:
        """Write the deep ones among `rows` [n] into their places in uint8 `images` [n,S,S,3]."""
        for place in map(tuple, np.argwhere(self._is_deep(rows))):
            row = rows[place]
            images[place] = to_8_bits(self.values(row), self.extents[row], self.value_range)

    def values(self, row: int) -> np.ndarray:
        """float32 [S,S,1|3]; empty for a row of 8 bits."""
        return self.planes[slice(*self.spans[row])].transpose(1, 2, 0)

    def _is_deep(self, rows: np.ndarray) -> np.ndarray:
        return self.spans[rows, 1] > self.spans[rows, 0]
