"""Max pooling."""

import flax.linen as nn
import jax


def max_pool(x: jax.Array, window: int, *, stride: int = 2, ceil: bool = False) -> jax.Array:
    """Takes the maximum of each square window of `x` [N, H, W, C].

    A last window that sticks out is dropped, or with `ceil` kept.
    """
    padding = [(0, _overhang(side, window, stride) if ceil else 0) for side in x.shape[1:3]]
    return nn.max_pool(x, (window, window), (stride, stride), padding)


def _overhang(side: int, window: int, stride: int) -> int:
    """How far the last window that starts inside a map sticks out of it."""
    if side < window:
        return window - side
    extra = (window - side) % stride
    return extra if extra < window else 0
