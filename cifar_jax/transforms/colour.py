"""Changes of colour. Images are float32 [N, H, W, 3] in [0, 1]; each gets its own draw."""

import jax
import jax.numpy as jnp

Range = tuple[float, float]


def random_hue_saturation(
    key: jax.Array, images: jax.Array, *, hue: float = 0.0, saturation: Range = (1.0, 1.0)
) -> jax.Array:
    """Turns the hue by up to ±`hue` of a circle, and scales the saturation within a range."""
    turn, factor = _uniform(key, images, (-hue, hue), saturation)
    return adjust_hue_saturation(images, turn=turn, factor=factor)


def random_brightness_contrast(
    key: jax.Array, images: jax.Array, *, brightness: float = 0.0, contrast: Range = (1.0, 1.0)
) -> jax.Array:
    """Adds up to ±`brightness`, and scales each channel about its mean. Nothing is clipped."""
    shift, factor = _uniform(key, images, (-brightness, brightness), contrast)
    if tuple(contrast) == (1, 1):
        return images + shift
    mean = images.mean(axis=1, keepdims=True).mean(axis=2, keepdims=True)
    return images * factor + (mean * (1 - factor) + shift)


def adjust_hue_saturation(
    images: jax.Array, *, turn: jax.Array | float, factor: jax.Array | float
) -> jax.Array:
    """Adds `turn` to H and multiplies S by `factor`, in HSV. Both are scalars or [N, 1, 1, 1]."""
    red, green, blue = jnp.split(images, 3, axis=-1)
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    sixths = jnp.where(
        value == red,
        green - blue,
        jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / jnp.where(chroma > 0, chroma, 1)
    # Each channel is a trapezoid over the hue circle; they lie a third of a turn apart.
    angle = sixths + 6 * turn + jnp.array([5.0, 3.0, 1.0])
    angle -= 6 * jnp.floor(angle / 6)
    return value - jnp.minimum(chroma * factor, value) * jnp.clip(2 - abs(angle - 2), 0, 1)


def normalise_contrast(images: jax.Array) -> jax.Array:
    """Global contrast normalisation: each image gets mean 0 and deviation 1.

    A deviation below one grey level counts as one grey level, so a blank image stays blank.
    """
    centred = images - images.mean(axis=(1, 2, 3), keepdims=True)
    variance = jnp.square(centred).mean(axis=(1, 2, 3), keepdims=True)
    return centred / jnp.sqrt(jnp.maximum(variance, 255.0**-2))


def equalised_yuv(images: jax.Array) -> jax.Array:
    """RGB to YUV (BT.601, with U and V about 0.5), and Y's 256-level histogram made flat."""
    red, _, blue = jnp.unstack(images, axis=-1)
    y = luma(images)
    # 8-bit colours have lumas in thousandths of a level; this rounds well clear of them all.
    levels = jnp.clip(jnp.floor(y * 255 + 0.5005), 0, 255).astype(jnp.int32)

    def equalise(levels: jax.Array) -> jax.Array:
        counts = jnp.bincount(levels.ravel(), length=256)
        darkest = counts[levels.min()]
        ranks = (counts.cumsum() - darkest) / jnp.maximum(levels.size - darkest, 1)
        return jnp.where(darkest < levels.size, ranks[levels], levels / 255)

    channels = jax.vmap(equalise)(levels), 0.492 * (blue - y) + 0.5, 0.877 * (red - y) + 0.5
    return jnp.stack(channels, axis=-1)


def luma(images: jax.Array) -> jax.Array:
    """Grey levels (BT.601): [..., 3] to [...]."""
    return 0.299 * images[..., 0] + 0.587 * images[..., 1] + 0.114 * images[..., 2]


def _uniform(key: jax.Array, images: jax.Array, *ranges: Range) -> list[jax.Array]:
    """For each range, one number an image, as [N, 1, 1, 1]."""
    draws = jax.random.uniform(key, (len(ranges), images.shape[0], 1, 1, 1))
    return [low + (high - low) * draw for (low, high), draw in zip(ranges, draws, strict=True)]
