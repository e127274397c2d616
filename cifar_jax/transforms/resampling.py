"""The one resampling behind every crop, flip, zoom and view. `views.take_windows` documents it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


def resample_windows(images: ArrayLike, windows: ArrayLike, size: int, pad_mode: str) -> jax.Array:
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
