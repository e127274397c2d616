"""Windows of an image, and the named sets of them that predictions are averaged over.

A window is (top, left, side, mirror): a square, in pixels, and 1 to flip it left to right.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from cifar_jax.config.settings import check
from cifar_jax.errors import UserError


class ViewSet(NamedTuple):
    windows: np.ndarray  # int32 [V, 4]; the first is always the centre crop
    weights: np.ndarray  # float32 [V], summing to 1


def view_set(name: str, *, image_size: int, crop: int = 0) -> ViewSet:
    """The windows of a named set, for a net whose input side is `crop` (0: the whole image).

    plain: the centre crop. mirror: that and its mirror image. The others are mirrored too:
    shifts: the centre crop, at twice the weight of its two diagonal shifts by a pixel.
    crops18: a 3x3 grid of crops. crops36: also a grid whose side is halfway to the image's.
    """
    check("predict.views", name)
    if not 0 <= crop <= image_size:
        raise UserError(
            f"augment.crop={crop} does not fit in images of {image_size}x{image_size}. "
            "Lower it, or raise data.image_size."
        )
    crop = crop or image_size

    def grid(side: int) -> list[tuple[int, int, int]]:
        step = (image_size - side) // 2
        offsets = (step, 0, 2 * step)
        return [(top, left, side) for top in offsets for left in offsets]

    centre = (image_size - crop) // 2
    squares = {
        "shifts": [(centre + shift, centre + shift, crop) for shift in (0, -1, 1)],
        "crops18": grid(crop),
        "crops36": grid(crop) + grid((image_size + crop) // 2),
    }.get(name, [(centre, centre, crop)])
    squares = list(dict.fromkeys(squares))  # a grid has no room where the crop is the image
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
    check("augment.pad_mode", pad_mode)
    images, windows = jnp.asarray(images), jnp.asarray(windows, jnp.float32)
    resample = functools.partial(_resample, size=size, pad_mode=pad_mode)
    room = np.array(images.shape[1:3]) - size
    if windows.ndim > 1 or room.min() < 0:
        return resample(images, windows)
    # Gathering pixels can take a quarter of a small net's prediction, and a mere crop needs none.
    corner = windows[:2]
    is_crop = (windows[2] == size) & (corner == jnp.round(corner).clip(0, room)).all()
    return lax.cond(is_crop, functools.partial(_crop, size=size), resample, images, windows)


def _crop(images: jax.Array, window: jax.Array, size: int) -> jax.Array:
    for axis in (1, 2):
        images = lax.dynamic_slice_in_dim(images, window[axis - 1].astype(jnp.int32), size, axis)
    images = images.astype(jnp.float32)
    return lax.cond(window[3] > 0, lambda x: x[:, :, ::-1], lambda x: x, images)


def _resample(images: jax.Array, windows: jax.Array, size: int, pad_mode: str) -> jax.Array:
    count, height, width, _ = images.shape
    top, left, side, mirror = jnp.broadcast_to(windows, (count, 4)).T
    centres = jnp.arange(size) + 0.5
    rows = _taps(top, side, centres, height, pad_mode)
    mirrored = jnp.where(mirror[:, None] > 0, size - centres, centres)
    columns = _taps(left, side, mirrored, width, pad_mode)
    return lax.platform_dependent(
        images, rows, columns, tpu=jax.vmap(_multiply), default=jax.vmap(_gather)
    )


class _Taps(NamedTuple):
    """For each row (or column) of the result, the two that it is a blend of."""

    indices: jax.Array  # int32 [..., 2, size]
    weights: jax.Array  # float32 [..., 2, size]


def _taps(
    start: jax.Array, side: jax.Array, centres: jax.Array, extent: int, pad_mode: str
) -> _Taps:
    start, side = start[:, None], side[:, None]
    size = centres.shape[-1]
    # XLA multiplies by a rounded 1 / size. In this form, a crop that is not resized stays exact.
    position = start + (centres - 0.5) + centres * (side - size) / size
    position = jnp.clip(position, jnp.floor(start), jnp.ceil(start + side) - 1)[:, None]
    indices = jnp.floor(position).astype(jnp.int32) + jnp.array([[0], [1]])
    weights = 1 - abs(position - indices)
    last = extent - 1
    if pad_mode == "zero":
        weights *= (indices >= 0) & (indices <= last)
    return _Taps(last - abs(indices % max(2 * last, 1) - last), weights)


def _gather(image: jax.Array, rows: _Taps, columns: _Taps) -> jax.Array:
    def blend(x: jax.Array, taps: _Taps, axis: int) -> jax.Array:
        first, second = (jnp.take(x, indices, axis, mode="clip") for indices in taps.indices)
        weights = jnp.expand_dims(taps.weights, (2 - axis, 3))
        return first * weights[0] + second * weights[1]

    return blend(blend(image, rows, axis=0), columns, axis=1)


def _multiply(image: jax.Array, rows: _Taps, columns: _Taps) -> jax.Array:
    """`_gather` as two matrix products, since TPUs gather small pieces slowly."""

    def matrix(taps: _Taps, extent: int) -> jax.Array:
        return (jax.nn.one_hot(taps.indices, extent) * taps.weights[..., None]).sum(axis=0)

    down, across = matrix(rows, image.shape[0]), matrix(columns, image.shape[1])
    return jnp.einsum("yh,hwc,xw->yxc", down, image, across, precision="highest")
