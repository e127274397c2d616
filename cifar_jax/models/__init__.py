"""Image classifiers by name: plain Flax Linen modules, NHWC images in, float32 logits out.

A family's file is imported when it is first asked for, so listing the names does not load JAX.
"""

from __future__ import annotations

import dataclasses
import importlib
import math
import numbers
from typing import TYPE_CHECKING, Any

from cifar_jax.errors import UserError, suggest

if TYPE_CHECKING:
    from flax import linen as nn

_MODELS = {
    "vgg": "vgg:VGG",
    "small_cnn": "small_cnn:SmallCNN",
    "small_cnn_residual": "small_cnn:SmallResidualCNN",
    "very_deep": "very_deep:VeryDeep",
    "nin": "nin:NetworkInNetwork",
    "vgg_bn_drop": "vgg_bn:VGGBNDrop",
    "vgg19_bn": "vgg_bn:VGG19BN",
    "periscope_base": "periscope:Base",
    "periscope_deeper": "periscope:Deeper",
    "periscope_smarter": "periscope:Smarter",
    "periscope_slim": "periscope:Slim",
    "periscope_choosy": "periscope:Choosy",
    "periscope_cslim": "periscope:ChoosySlim",
    "periscope_gooey": "periscope:Gooey",
    "resnet18": "resnet:ResNet18",
    "wrn_28_10": "resnet:WideResNet",
    "sprint": "sprint:Sprint",
}
_COMMON_FIELDS = ("num_classes", "dtype", "axis_name")


def list_models() -> list[str]:
    """The names that `create_model` knows."""
    return list(_MODELS)


def model_options(name: str) -> dict[str, Any]:
    """A model's own options and their defaults (`dataclasses.MISSING` where it has none)."""
    return {
        field.name: field.default
        for field in dataclasses.fields(_model_class(name))
        if field.init and field.name not in (*_COMMON_FIELDS, "parent", "name")
    }


def create_model(
    name: str,
    *,
    num_classes: int,
    dtype: Any = "float32",
    axis_name: str | None = None,
    **options: Any,
) -> nn.Module:
    """Builds a model.

    Args:
        name: One of `list_models()`, or `package.module:Class` for a Linen module of your own.
        num_classes: How many logits it gives.
        dtype: What it computes in. Parameters and logits are float32 whatever this is.
        axis_name: The mapped axis, if any, over which BatchNorm takes its batch statistics.
        **options: The model's own fields, such as `width`; see `model_options`.
    """
    import jax.numpy as jnp

    if num_classes < 1:
        raise UserError(f"num_classes must be at least 1, not {num_classes}.")
    defaults = model_options(name)
    for option, value in options.items():
        if option not in defaults:
            remedy = suggest(option, defaults) if defaults else "It takes none."
            raise UserError(f"The model {name} has no option model.{option}. {remedy}")
        if name in _MODELS:
            _check_option(option, value, defaults[option])
    # Tuples keep the module hashable when its options come back from JSON.
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}
    try:
        return _model_class(name)(
            num_classes=num_classes, dtype=jnp.dtype(dtype), axis_name=axis_name, **options
        )
    except TypeError as error:
        raise UserError(f"The model {name} cannot be built: {error}.") from error


def _model_class(name: str) -> Any:
    if name in _MODELS:
        module, _, attribute = _MODELS[name].partition(":")
        return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)

    module, _, attribute = name.partition(":")
    if not attribute.isidentifier() or not all(part.isidentifier() for part in module.split(".")):
        raise UserError(
            f"model.name={name} is neither a known model nor of the form package.module:Class. "
            + suggest(name, _MODELS)
        )
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except ImportError as error:
        raise UserError(
            f"model.name={name} cannot be imported: {error}. "
            "Install it, or add its folder to PYTHONPATH."
        ) from error

    from flax import linen as nn

    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"model.name={name}: {module} has no flax.linen.Module named {attribute}.")
    fields = {field.name for field in dataclasses.fields(found)}
    if missing := [field for field in _COMMON_FIELDS if field not in fields]:
        raise UserError(f"model.name={name}: add these fields to the class: {', '.join(missing)}.")
    return found


def _check_option(option: str, value: Any, default: Any) -> None:
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if isinstance(default, bool):
        valid, wanted = value in (True, False), "True or False"
    elif option == "dropout":
        valid, wanted = is_number and 0 <= value < 1, "at least 0 and below 1"
    elif isinstance(default, int):
        valid = isinstance(value, numbers.Integral) and int(value) > 0
        wanted = f"a whole number above 0, such as {default}"
    elif option == "width":
        valid, wanted = is_number and value > 0, "a number above 0"
    elif isinstance(default, float):
        valid, wanted = is_number, f"a number, such as {default}"
    elif isinstance(default, tuple):
        valid, wanted = isinstance(value, tuple | list), f"a tuple, such as {default}"
    else:
        return
    if not valid:
        raise UserError(f"model.{option} must be {wanted}, not {value!r}.")
