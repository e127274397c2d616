"""TrivialAugment, wide (Müller and Hutter, 2021): one random operation at a random strength.

The operations follow Pillow's. Each takes one image, float32 [H, W, 3] in 0..255, and a
strength in [-1, 1], whose sign some ignore.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cifar_jax.transforms.colour import luma

STRENGTHS = 30  # steps from none to full
Operation = Callable[[jax.Array, jax.Array], jax.Array]


def trivial_augment(key: jax.Array, images: jax.Array) -> jax.Array:
    """uint8 [N, H, W, 3] to the same, with one of `OPERATIONS` applied to each image.

    A batched `lax.switch` would run every operation on every image. Instead the images are
    dealt at random into one hand for each operation, so each is touched once.
    """
    count = images.shape[0]
    hand = -(-count // len(OPERATIONS))
    deal, level, sign = jax.random.uniform(key, (3, len(OPERATIONS) * hand))
    strengths = jnp.floor(level * (STRENGTHS + 1)) / STRENGTHS * jnp.where(sign < 0.5, -1, 1)
    order = jnp.argsort(deal)  # numbers from `count` up are blanks that fill the hands
    hands = jnp.asarray(images)[jnp.minimum(order, count - 1).reshape(-1, hand)]
    results = [
        apply_operation(name, dealt, strength)
        for name, dealt, strength in zip(
            OPERATIONS, hands, strengths.reshape(-1, hand), strict=True
        )
    ]
    return jnp.concatenate(results)[jnp.argsort(order)[:count]]


def apply_operation(name: str, images: jax.Array, strengths: jax.Array) -> jax.Array:
    """One of `OPERATIONS` on uint8 [N, H, W, 3], at strengths [N] in [-1, 1]."""
    changed = jax.vmap(OPERATIONS[name])(images.astype(jnp.float32), strengths)
    return jnp.clip(jnp.round(changed), 0, 255).astype(jnp.uint8)


def _warp(
    image: jax.Array,
    *,
    xx: ArrayLike = 1.0,
    xy: ArrayLike = 0.0,
    x0: ArrayLike = 0.0,
    yx: ArrayLike = 0.0,
    yy: ArrayLike = 1.0,
    y0: ArrayLike = 0.0,
) -> jax.Array:
    """Reads the pixel nearest an affine map of each position about the centre; black outside."""
    height, width, _ = image.shape
    y = jnp.arange(height)[:, None] + (1 - height) / 2
    x = jnp.arange(width) + (1 - width) / 2
    row = jnp.floor(yx * x + yy * y + y0 + height / 2).astype(jnp.int32)
    column = jnp.floor(xx * x + xy * y + x0 + width / 2).astype(jnp.int32)
    return image.at[row, column].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _rotate(image: jax.Array, strength: jax.Array) -> jax.Array:
    angle = jnp.deg2rad(135 * strength)
    return _warp(image, xx=jnp.cos(angle), xy=-jnp.sin(angle), yx=jnp.sin(angle), yy=jnp.cos(angle))


def _enhance(plain: Callable[[jax.Array], ArrayLike]) -> Operation:
    """Moves an image away from, or towards, a plain version of itself."""
    return lambda image, strength: image + 0.99 * strength * (image - plain(image))


def _smooth(image: jax.Array) -> jax.Array:
    """A 3x3 mean that counts the centre five times. The border stays."""
    rows = image[:-2] + image[1:-1] + image[2:]
    boxes = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return image.at[1:-1, 1:-1].set((boxes + 4 * image[1:-1, 1:-1]) / 13)


def _posterise(image: jax.Array, strength: jax.Array) -> jax.Array:
    dropped_bits = jnp.round(6 * abs(strength)).astype(jnp.uint8)
    return image.astype(jnp.uint8) >> dropped_bits << dropped_bits


def _solarise(image: jax.Array, strength: jax.Array) -> jax.Array:
    return jnp.where(image < 256 * (1 - abs(strength)), image, 255 - image)


def _autocontrast(image: jax.Array, _: jax.Array) -> jax.Array:
    low, high = image.min(axis=(0, 1)), image.max(axis=(0, 1))
    return jnp.where(high > low, (image - low) * 255 / jnp.maximum(high - low, 1), image)


def _equalise(image: jax.Array, _: jax.Array) -> jax.Array:
    def channel(levels: jax.Array) -> jax.Array:
        counts = jnp.bincount(levels.ravel(), length=256)
        step = (levels.size - counts[levels.max()]) // 255
        table = (counts.cumsum() - counts + step // 2) // jnp.maximum(step, 1)
        return jnp.where(step > 0, table[levels], levels)

    return jax.vmap(channel, in_axes=2, out_axes=2)(image.astype(jnp.int32))


OPERATIONS: dict[str, Operation] = {
    "identity": lambda image, _: image,
    "shear_x": lambda image, strength: _warp(image, xy=0.99 * strength),
    "shear_y": lambda image, strength: _warp(image, yx=0.99 * strength),
    # The paper's 32 pixels, in images of any size that is at least that.
    "translate_x": lambda image, strength: _warp(image, x0=min(32, image.shape[1]) * strength),
    "translate_y": lambda image, strength: _warp(image, y0=min(32, image.shape[0]) * strength),
    "rotate": _rotate,
    "brightness": _enhance(lambda image: 0.0),
    "colour": _enhance(lambda image: luma(image)[..., None]),
    "contrast": _enhance(lambda image: luma(image).mean()),
    "sharpness": _enhance(_smooth),
    "posterise": _posterise,
    "solarise": _solarise,
    "autocontrast": _autocontrast,
    "equalise": _equalise,
}
