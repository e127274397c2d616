"""The few operations that XLA runs near a CPU's limits, for the fast layers to be made of.

These are matrix products with a float32 result, and loops whose innermost axis is contiguous.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike


def unfused(function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Returns `function(*args)`, computed once and stored in row-major order.

    Left alone, XLA merges two passes over an array into one that repeats the first for every
    use. A call that is not inlined stops that. `lax.optimization_barrier` would also stop XLA
    from merging equal calls, which is how a layer's gradients share work with its forward pass.
    """
    shape: list[int] = []

    def as_matrix(*args: Any) -> jax.Array:
        y = function(*args)
        shape[:] = y.shape
        return y.reshape(-1, y.shape[-1])  # Or XLA would leave a transpose to a slow copy later.

    return set_xla_metadata(jax.jit(as_matrix)(*args), inlineable="false").reshape(shape)


def pack(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Stores `x` for a layer that computes in `dtype`: as bfloat16's bits, or else as float32.

    XLA widens a whole bfloat16 array before it moves any of it. It leaves uint16 alone.
    """
    if dtype != jnp.bfloat16:
        return x.astype(jnp.float32)
    if x.dtype == jnp.bfloat16:
        return x.view(jnp.uint16)
    # bfloat16 is the upper half of float32. This rounds to the nearest, ties away from zero.
    return ((x.astype(jnp.float32).view(jnp.uint32) + 0x8000) >> 16).astype(jnp.uint16)


def unpack(x: jax.Array) -> jax.Array:
    """The floats that `pack` stored."""
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def take(x: jax.Array, indices: np.ndarray, axis: int) -> jax.Array:
    """`jnp.take` without its bounds checks, which would keep a loop from being vectorised."""
    place = (slice(None),) * axis + (indices.astype(np.int32),)
    return x.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)


def mix(matrix: np.ndarray, x: jax.Array, axis: int, dtype: DTypeLike) -> jax.Array:
    """Applies a sparse `matrix` [M, L] along an axis of length L, from packed to packed.

    Each slice of the result is a weighted sum of a few slices of `x`, added in float32. So one
    loop can pad, cut overlapping tiles and transform them, and the matrix's transpose undoes it
    in the same way, without the scatter that autodiff would use.
    """
    terms = max(1, np.count_nonzero(matrix, axis=1).max())
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :terms]
    weights = np.take_along_axis(matrix, columns, axis=1).astype(np.float32)
    columns = np.where(weights == 0, columns[:, :1], columns)  # Spare terms reread a cached slice.

    def term(column: np.ndarray, weight: np.ndarray) -> jax.Array:
        part = take(x, column, axis)
        if part.dtype == jnp.uint16:
            part = (part.astype(jnp.uint32) << 16).view(jnp.float32)
        return part * weight.reshape(-1, *[1] * (x.ndim - 1 - axis))

    return pack(functools.reduce(jnp.add, map(term, columns.T, weights.T)), dtype)


def operand(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` in the type that a layer of `dtype` multiplies. CPUs have no fast float16 product."""
    return x.astype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` in float32, for [..., M, L] and [..., L, N]."""
    return _contract("...ml,...ln->...mn", a, b)


def matmul_transposed(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b.mT` in float32, for [..., M, L] and [..., N, L]."""
    if a.shape[-2] == 1 and a.dtype == jnp.bfloat16:  # For a lone row, XLA would widen all of `b`.
        return matmul_transposed(a.repeat(2, axis=-2), b)[..., :1, :]
    return _contract("...ml,...nl->...mn", a, b)


def matmul_over_rows(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a.mT @ b` in float32, for [..., L, M] and [..., L, N]: the form of a weight gradient.

    The fast kernels take no transposed left operand, so it is transposed in memory first.
    Tall, narrow matrices go in blocks of rows, which fit the cache and give each core a share.
    """
    *batch, rows, _ = a.shape
    most = max(1024, 16 * min(a.shape[-1], b.shape[-1]))
    fewest = -(-rows // most)
    blocks = next((n for n in range(fewest, 4 * fewest) if rows % n == 0), 1)
    a, b = (x.reshape(-1, rows // blocks, x.shape[-1]) for x in (a, b))
    products = matmul(unfused(jnp.matrix_transpose, a), b)
    return products.reshape(*batch, blocks, *products.shape[1:]).sum(axis=-3)


def _contract(axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
    # Asked for a bfloat16 result, XLA is half as fast. And were it free to fold a neighbouring
    # transpose into a bfloat16 product, it could end with one that it has no kernel for.
    return unfused(functools.partial(jnp.einsum, axes, preferred_element_type=jnp.float32), a, b)
