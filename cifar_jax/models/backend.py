"""The choice between a layer's fast CPU form and its plain XLA form."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax

# Part of jit's cache key, so a function traced in one mode is never reused in the other.
_plain = jax.make_user_context(False)


def plain_xla() -> AbstractContextManager[Any]:
    """Makes the layers traced inside use only XLA's own operations, on every platform."""
    return _plain(True)


def on_cpu(fast: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    """Returns `fast(*args)` when compiled for a CPU, and `plain(*args)` otherwise."""
    if _plain.value:
        return plain(*args)
    return lax.platform_dependent(*args, cpu=fast, default=plain)
