"""Windows of an image, and the named sets of them that predictions are averaged over.

A window is (top, left, side, mirror): a square, in pixels, and 1 to flip it left to right.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cifar_jax.errors import UserError, suggest

VIEWS = ("plain", "mirror", "shifts", "crops18", "crops36")


class ViewSet(NamedTuple):
    windows: np.ndarray  # int32 [V, 4]; the first is always the centre crop
    weights: np.ndarray  # float32 [V], summing to 1


def view_set(name: str, *, image_size: int, crop: int = 0) -> ViewSet:
    """The windows of a named set, for a net whose input side is `crop` (0: the whole image).

    plain: the centre crop. mirror: that and its mirror image. The others are mirrored too:
    shifts: the centre crop, at twice the weight of its two diagonal shifts by a pixel.
    crops18: a 3x3 grid of crops. crops36: also a grid whose side is halfway to the image's.
    """
    if name not in VIEWS:
        raise UserError(f"There are no views named {name}. {suggest(name, VIEWS)}")
    if not 0 <= crop <= image_size:
        raise UserError(
            f"augment.crop={crop} does not fit in images of {image_size}x{image_size}. "
            "Lower it, or raise data.image_size."
        )
    crop = crop or image_size

    def grid(side: int) -> list[tuple[int, int, int]]:
        step = (image_size - side) // 2
        return [(*corner, side) for corner in itertools.product((step, 0, 2 * step), repeat=2)]

    centre = (image_size - crop) // 2
    squares = {
        "shifts": [(centre + shift, centre + shift, crop) for shift in (0, -1, 1)],
        "crops18": grid(crop),
        "crops36": grid(crop) + grid((image_size + crop) // 2),
    }.get(name, [(centre, centre, crop)])
    mirrors = (0,) if name == "plain" else (0, 1)
    windows = np.array([(*square, mirror) for square in squares for mirror in mirrors], np.int32)
    weights = np.ones(len(windows), np.float32)
    if name == "shifts":
        weights[:2] = 2
    return ViewSet(windows, weights / weights.sum())


def take_windows(
    images: ArrayLike, windows: ArrayLike, *, size: int, pad_mode: str = "reflect"
) -> jax.Array:
    """Cuts a window from each image and resizes it: [N, H, W, C] to float32 [N, size, size, C].

    Resizing is bilinear, with half-pixel centres and no antialiasing.

    Args:
        images: Pixels of any type and range.
        windows: [N, 4], or [4] for the same in every image. Fractions of a pixel are allowed.
        size: The side of the result.
        pad_mode: What lies outside the image: "reflect" (its edge is not repeated) or "zero".
    """
    images = jnp.asarray(images, jnp.float32)
    count, height, width, _ = images.shape
    top, left, side, mirror = jnp.broadcast_to(jnp.asarray(windows, jnp.float32), (count, 4)).T
    rows = _interpolation(top, side, size, height, pad_mode)
    columns = _interpolation(left, side, size, width, pad_mode)
    columns = jnp.where(mirror[:, None, None] > 0, columns[:, ::-1], columns)
    images = jnp.einsum("nyh,nhwc->nywc", rows, images, precision="highest")
    return jnp.einsum("nxw,nywc->nyxc", columns, images, precision="highest")


def _interpolation(
    start: jax.Array, side: jax.Array, size: int, extent: int, pad_mode: str
) -> jax.Array:
    """[N, size, extent]: how much each pixel of one axis gives to each pixel of the result."""
    start, side = start[:, None], side[:, None]
    position = start + (jnp.arange(size) + 0.5) * (side / size) - 0.5
    position = jnp.clip(position, jnp.floor(start), jnp.ceil(start + side) - 1)
    if pad_mode == "reflect":
        last = extent - 1
        position = last - abs(position % max(2 * last, 1) - last)
    return jnp.maximum(0, 1 - abs(position[..., None] - jnp.arange(extent)))
