"""Image classifiers by name: plain Flax Linen modules, NHWC images in, float32 logits out.

A family's file is imported when it is first asked for, so listing the names does not load JAX.
"""

from typing import TYPE_CHECKING, Any

from cifar_jax.models.registry import (
    check_name,
    create_model,
    is_pretrained,
    list_models,
    model_options,
    named_code,
)

if TYPE_CHECKING:
    from cifar_jax.models.pretrained import load_pretrained

__all__ = [
    "check_name",
    "create_model",
    "is_pretrained",
    "list_models",
    "load_pretrained",
    "model_options",
    "named_code",
]


def __getattr__(name: str) -> Any:
    if name != "load_pretrained":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cifar_jax.models.pretrained import load_pretrained

    return load_pretrained
