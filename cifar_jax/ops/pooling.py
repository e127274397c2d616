"""Max pooling whose gradient is a loop over the input, where XLA's own is a slow scatter."""

import dataclasses
import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cifar_jax.ops.backend import wants_plain
from cifar_jax.ops.bilinear import Bilinear
from cifar_jax.ops.cpu_ops import take, unfused

Pair = tuple[int, ...]  # Down and across.


def max_pool(x: jax.Array, window: int, *, stride: int = 2, ceil: bool = False) -> jax.Array:
    """Takes the maximum of each square window of `x` [N, H, W, C].

    A last window that sticks out is dropped, or with `ceil` kept. Of equal values, the first in
    the window gets the gradient.
    """
    padding = [(0, _overhang(side, window, stride) if ceil else 0) for side in x.shape[1:3]]
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-np.inf) if ceil else x
    if wants_plain(x) or window > min(*x.shape[1:3], 255):  # The winner's index is a byte.
        return nn.max_pool(x, (window, window), (stride, stride))
    if window <= 2:
        return _pool(x, (window, window), (stride, stride))
    # An axis at a time, which takes fewer comparisons.
    return _pool(_pool(x, (1, window), (1, stride)), (window, 1), (stride, 1))


def _overhang(side: int, window: int, stride: int) -> int:
    """How far the last window that starts inside a map sticks out of it."""
    if side < window:
        return window - side
    extra = (window - side) % stride
    return extra if extra < window else 0


def _candidates(x: jax.Array, window: Pair, stride: Pair) -> list[jax.Array]:
    """For each place in the window, row by row, its value in every window: [N, H', W', C]."""
    count, height, width, channels = x.shape
    return [
        lax.slice(
            x,
            (0, row, column, 0),
            (count, height - window[0] + row + 1, width - window[1] + column + 1, channels),
            (1, *stride, 1),
        )
        for row, column in np.ndindex(window)
    ]


def _maxima(x: jax.Array, window: Pair, stride: Pair) -> jax.Array:
    return functools.reduce(jnp.maximum, _candidates(x, window, stride))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _pool(x: jax.Array, window: Pair, stride: Pair) -> jax.Array:
    """What prediction runs. Fused with the layers before, it would redo them for each window."""
    find = functools.partial(_maxima, window=window, stride=stride)
    return lax.platform_dependent(x, cpu=functools.partial(unfused, find), default=find)


@_pool.defjvp
def _pool_jvp(
    window: Pair, stride: Pair, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    best, *others = _candidates(lax.stop_gradient(x), window, stride)
    winners = jnp.zeros(best.shape, jnp.uint8)
    for place, value in enumerate(others, 1):
        winners = jnp.where(value > best, place, winners)
        best = jnp.maximum(best, value)
    return _pool(x, window, stride), _Pick(x.shape[1:3], window, stride)(dx, winners)


@dataclasses.dataclass(frozen=True)
class _Pick(Bilinear):
    """From each window of `x`, the value at the place that `w`, uint8 [N, H', W', C], names.

    It is linear in `x` only, which is enough: an integer has no gradient.
    """

    size: Pair
    window: Pair
    stride: Pair

    def plain(self, x: jax.Array, w: jax.Array) -> jax.Array:
        candidates = enumerate(_candidates(x, self.window, self.stride))
        return functools.reduce(jnp.add, (jnp.where(w == place, c, 0) for place, c in candidates))

    forward = plain

    def input_gradient(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        """Each pixel visits the few windows that cover it, and adds up those that it won."""
        if self.window == self.stride and self.size == tuple(
            np.multiply(self.stride, w.shape[1:3])
        ):
            # The windows tile the map, so each can simply be spread over its own pixels.
            return unfused(self._spread, w, dy).reshape(len(dy), *self.size, -1)
        covers = list(map(_covers, self.size, self.window, self.stride, dy.shape[1:3]))

        def collect(w: jax.Array, dy: jax.Array) -> jax.Array:
            terms = []
            for (rows, down), (columns, across) in itertools.product(*covers):
                inside = (down[:, None] >= 0) & (across >= 0)
                place = np.where(inside, down[:, None] * self.window[1] + across, 255)
                winner, gradient = (take(take(a, rows, 1), columns, 2) for a in (w, dy))
                terms.append(jnp.where(winner == place[..., None].astype(np.uint8), gradient, 0))
            return functools.reduce(jnp.add, terms)

        return unfused(collect, w, dy)

    def _spread(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        places = np.arange(np.prod(self.window), dtype=np.uint8).reshape(self.window)
        won = w[:, :, None, :, None] == places[:, None, :, None]
        return jnp.where(won, dy[:, :, None, :, None], 0)


def _covers(size: int, window: int, stride: int, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The last window over each pixel of an axis, then the one before it, and so on.

    Each comes as the window's number and the pixel's place in it, -1 where there is none.
    """
    pixels, covers = np.arange(size), []
    for back in range(-(-window // stride)):
        number = pixels // stride - back
        place = pixels - number * stride
        exists = (number >= 0) & (number < count) & (place < window)
        covers.append((number.clip(0, count - 1), np.where(exists, place, -1)))
    return covers
