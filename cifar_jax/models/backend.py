"""The switch between the layers' fast forms and plain XLA."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

# Part of jit's cache key, so a function traced in one mode is never reused in the other.
_plain = jax.make_user_context(False)


def plain_xla() -> AbstractContextManager[Any]:
    """Makes the layers traced inside use only XLA's own operations, on every platform."""
    return _plain(True)


def wants_plain(*arrays: jax.Array) -> bool:
    """Whether a layer must take its plain form for these arrays.

    The fast forms need known, non-empty shapes and a usual float type. They know nothing of
    types that carry a sharding, which explicit meshes and a checked `shard_map` bring.
    """
    return _plain.value or any(
        x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16)
        or any(jax.export.is_symbolic_dim(size) or size == 0 for size in x.shape)
        or jax.typeof(x).sharding.mesh.explicit_axes
        or jax.typeof(x).manual_axis_type.varying
        for x in arrays
    )
