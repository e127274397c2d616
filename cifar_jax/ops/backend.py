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


def wants_plain(x: jax.Array, *parameters: jax.Array) -> bool:
    """Whether a layer must take its plain form for this input and these parameters.

    The fast forms need known, non-empty shapes and a usual float type. They know nothing of
    types that carry a sharding, which explicit meshes and a checked `shard_map` bring.
    """
    if _plain.value or x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return True
    return any(
        any(jax.export.is_symbolic_dim(size) or size == 0 for size in kind.shape)
        or kind.sharding.mesh.explicit_axes
        or kind.manual_axis_type.varying
        for kind in map(jax.typeof, (x, *parameters))
    )
