"""Random crops, flips, turns and zooms of batches [N, S, S, C]; each image gets its own draw."""

import jax
import jax.numpy as jnp

from cifar_jax.transforms.views import take_windows


def random_crop(
    key: jax.Array, images: jax.Array, *, size: int, pad: int = 0, pad_mode: str = "reflect"
) -> jax.Array:
    """Pads by `pad` and crops anywhere: float32 [N, size, size, C]."""
    count, image_size = images.shape[:2]
    windows = jnp.broadcast_to(jnp.array([0, 0, size, 0]), (count, 4))
    windows = move_windows(jax.random.uniform(key, (count, 2)), windows, pad=pad, over=image_size)
    return take_windows(images, windows, size=size, pad_mode=pad_mode)


def random_flip(key: jax.Array, images: jax.Array, *, vertical: bool = False) -> jax.Array:
    """Mirrors half of the images, left to right or else top to bottom."""
    flipped = jnp.flip(images, axis=1 if vertical else 2)
    return jnp.where(jax.random.bernoulli(key, 0.5, (images.shape[0], 1, 1, 1)), flipped, images)


def random_quarter_turn(key: jax.Array, images: jax.Array) -> jax.Array:
    """Turns each image by 0, 90, 180 or 270 degrees."""
    quarter, half = jax.random.bernoulli(key, 0.5, (2, images.shape[0], 1, 1, 1))
    images = jnp.where(quarter, jnp.rot90(images, axes=(1, 2)), images)
    return jnp.where(half, images[:, ::-1, ::-1], images)


def random_zoom(key: jax.Array, images: jax.Array, *, least: float) -> jax.Array:
    """Enlarges the centre of half of the images: a square of `least` to 1 times the side."""
    count, size = images.shape[:2]
    windows = zoom_windows(key, jnp.broadcast_to(jnp.array([0, 0, size, 0]), (count, 4)), least)
    return take_windows(images, windows, size=size)


def move_windows(draws: jax.Array, windows: jax.Array, *, pad: int, over: int = 0) -> jax.Array:
    """Moves windows [N, 4] by whole pixels, as told by uniform draws [N or 1, 2] in [0, 1).

    They move by up to ±`pad`, or, given an image's side as `over`, anywhere in that image padded.
    """
    first, slack = (0, over - windows[:, 2:3]) if over else (windows[:, :2], 0)
    corners = first - pad + jnp.floor(draws * (slack + 2 * pad + 1))
    return jnp.concatenate([corners.astype(windows.dtype), windows[:, 2:]], axis=1)


def zoom_windows(key: jax.Array, windows: jax.Array, least: float) -> jax.Array:
    """Shrinks half of the windows [N, 4] about their centres, to `least` to 1 times the side."""
    # The draws below zero are the half that stay as they are.
    share = jnp.maximum(jax.random.uniform(key, (windows.shape[0], 1), minval=-1), 0)
    return windows + share * (1 - least) * windows[:, 2:3] * jnp.array([0.5, 0.5, -1, 0])


def shrink_windows(key: jax.Array, windows: jax.Array, least_area: float) -> jax.Array:
    """Random resized crops: any square of `least_area` to all of each window's [N, 4] area."""
    area, down, across = jax.random.uniform(key, (3, windows.shape[0]))
    lost = windows[:, 2] * (1 - jnp.sqrt(least_area + area * (1 - least_area)))
    return windows + jnp.stack([lost * down, lost * across, -lost, 0 * lost], axis=1)
