"""Max pooling whose gradient is a loop over the input, where XLA's own is a slow scatter."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cifar_jax.models.backend import wants_plain
from cifar_jax.models.cpu_ops import unfused

Pair = tuple[int, int]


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _pool(x: jax.Array, window: Pair, stride: Pair) -> jax.Array:
    return functools.reduce(jnp.maximum, _candidates(x, window, stride))


def _winners(x: jax.Array, window: Pair, stride: Pair) -> jax.Array:
    """The place of each window's first maximum, as uint8 [N, H', W', C]."""
    best, *others = _candidates(x, window, stride)
    winner = jnp.zeros(best.shape, jnp.uint8)
    for place, value in enumerate(others, 1):
        winner = jnp.where(value > best, place, winner)
        best = jnp.maximum(best, value)
    return winner


@_pool.defjvp
def _pool_jvp(
    window: Pair, stride: Pair, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Picks the winners' tangents, in a form that transposes to broadcasts and selects.

    A window is covered by cells the size of the stride. One cell of every window tiles the map,
    so a reshape lines it up with the winners.
    """
    (x,), (dx,) = primals, tangents
    y = _pool(x, window, stride)
    count, height, width, channels = y.shape
    find = functools.partial(_winners, window=window, stride=stride)
    winner = lax.platform_dependent(
        lax.stop_gradient(x), cpu=functools.partial(unfused, find), default=find
    )[:, :, None, :, None]

    def pick(top: int, left: int) -> jax.Array:
        bottom = top + height * stride[0] - x.shape[1]
        right = left + width * stride[1] - x.shape[2]
        edges = [(0, 0, 0), (-top, bottom, 0), (-left, right, 0), (0, 0, 0)]  # Negative ones cut.
        cells = lax.pad(dx, jnp.zeros((), dx.dtype), edges)
        cells = cells.reshape(count, height, stride[0], width, stride[1], channels)
        rows, columns = top + np.arange(stride[0])[:, None], left + np.arange(stride[1])
        inside = (rows < window[0]) & (columns < window[1])
        places = np.where(inside, rows * window[1] + columns, 255).astype(np.uint8)
        return jnp.where(winner == places[:, None, :, None], cells, 0).sum((2, 4), dtype=dx.dtype)

    corners = itertools.product(range(0, window[0], stride[0]), range(0, window[1], stride[1]))
    return y, functools.reduce(jnp.add, itertools.starmap(pick, corners))
