"""Cutout, mixup and CutMix. Images are float32 [N, H, W, C], and targets float32 [N, classes]."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def cutout(key: jax.Array, images: jax.Array, *, side: int, fill: float = 0.5) -> jax.Array:
    """Fills one square, wholly inside each image (DeVries and Taylor, 2017)."""
    count, height, width, _ = images.shape
    room = jnp.array([[max(height - side, 0)], [max(width - side, 0)]])
    top, left = jnp.floor(jax.random.uniform(key, (2, count)) * (room + 1))
    return jnp.where(
        _span(top, side, height, axis=1) & _span(left, side, width, axis=2), fill, images
    )


def mix(
    key: jax.Array,
    images: jax.Array,
    targets: jax.Array,
    *,
    alpha: ArrayLike,
    cut: bool | jax.Array = False,
    mask: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Mixes each image with the next, and their targets in the proportion of their pixels.

    Args:
        alpha: Each image's share of its partner is drawn from Beta(alpha, alpha).
        cut: False blends the two (mixup; Zhang et al., 2017). True pastes in a box of the
            partner (CutMix; Yun et al., 2019). May be traced.
        mask: bool [N], true for the real rows, which come first. They never mix with padding.
    """
    count, height, width, _ = images.shape
    share_key, box_key = jax.random.split(key)
    share = jax.random.beta(share_key, alpha, alpha, (count,))

    extent = jnp.array([[height], [width]])
    sides = jnp.round(extent * jnp.sqrt(share))
    top, left = jnp.floor(jax.random.uniform(box_key, (2, count)) * extent) - sides // 2
    box = _span(top, sides[0], height, axis=1) & _span(left, sides[1], width, axis=2)

    pixel_share = jnp.where(cut, box, share[:, None, None, None])
    target_share = pixel_share.mean(axis=(1, 2))  # a box may stick out of the image
    last = jnp.arange(1, count + 1) == (count if mask is None else mask.sum())

    def blend(x: jax.Array, share: jax.Array) -> jax.Array:
        # Rolling is several times faster here than indexing by a permutation.
        partners = jnp.where(last.reshape(-1, *[1] * (x.ndim - 1)), x[0], jnp.roll(x, -1, axis=0))
        return (1 - share) * x + share * partners

    return blend(images, pixel_share), blend(targets, target_share)


def _span(start: jax.Array, length: ArrayLike, extent: int, *, axis: int) -> jax.Array:
    """Which rows (axis 1) or columns (axis 2) of each image are within `length` from `start`."""
    position = jnp.arange(extent)
    inside = (position >= start[:, None]) & (position < (start + length)[:, None])
    return jnp.expand_dims(inside, (3 - axis, 3))
