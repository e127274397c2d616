"""From a name and options to a model. JAX is imported only when a model is built."""

from __future__ import annotations

import dataclasses
import importlib
import math
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cifar_jax import plugins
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
    "resnet18": "resnet:ResNet",
    "resnet34": "resnet:ResNet34",
    "resnet50": "resnet:ResNet50",
    "wrn_28_10": "wide_resnet:WideResNet",
    "sprint": "sprint:Sprint",
    "vit": "vit:ViT",
    "convnext": "convnext:ConvNeXt",
}
_COMMON_FIELDS = ("num_classes", "dtype", "axis_name")
_PRETRAINED_OPTIONS = ("drop_path", "pool")  # The weights fix the others.


def list_models() -> list[str]:
    """The names of the shipped models."""
    return list(_MODELS)


def is_pretrained(name: str) -> bool:
    """Whether a `model.name` stands for pretrained weights: a Hugging Face id, or a folder."""
    if not name or name in _MODELS:
        return False
    return Path(name).is_dir() or ("/" in name and ":" not in name)


def check_name(name: str) -> None:
    """Refuses a `model.name` that has none of the known forms. Imports and downloads nothing."""
    if name in _MODELS or is_pretrained(name) or ":" in name:
        return
    remedy = f"Did you mean timm/{name}?" if "." in name else suggest(name, _MODELS)
    raise UserError(
        f"There is no model.name {name}. {remedy} It may also be a Hugging Face id such as "
        "timm/resnet18.a1_in1k, a folder of such weights, or package.module:Class."
    )


def named_code(options: Mapping[str, Any]) -> list[str]:
    """Every `package.module:Class` that building the model of these `model.*` keys may import."""
    values = (options.get("name", ""), options.get("block", ""))
    return [value for value in values if plugins.is_reference(value)]


def model_options(name: str) -> dict[str, Any]:
    """A model's own options and their defaults (`dataclasses.MISSING` where it has none)."""
    if not is_pretrained(name):
        return _fields(_model_class(name))
    model = create_model(name, num_classes=1)
    return {option: getattr(model, option) for option in _pretrained_options(type(model))}


def create_model(
    name: str,
    *,
    num_classes: int,
    dtype: Any = "float32",
    axis_name: str | None = None,
    architecture: Mapping[str, Any] | None = None,
    **options: Any,
) -> nn.Module:
    """Builds a model, without weights.

    Args:
        name: One of `list_models()`; `package.module:Class` for a Linen module of your own; or
            an id or folder as for `load_pretrained`.
        num_classes: How many logits it gives.
        dtype: What it computes in. Parameters and logits are float32 whatever this is.
        axis_name: The mapped axis, if any, over which BatchNorm takes its batch statistics.
        architecture: What `load_pretrained(name)` gave, which spares reading its files again.
        **options: The model's own fields, such as `width`; see `model_options`.
    """
    if num_classes < 1:
        raise UserError(f"num_classes must be at least 1, not {num_classes}.")
    options |= {"num_classes": num_classes, "dtype": dtype, "axis_name": axis_name}
    if architecture is not None:
        return build_pretrained(name, architecture, **options)
    if is_pretrained(name):
        return importlib.import_module(__package__).load_pretrained(name, **options).model
    kind = _model_class(name)
    _refuse_unknown(name, options, _fields(kind))
    return _build(name, kind, options)


def build_pretrained(name: str, architecture: Mapping[str, Any], **options: Any) -> nn.Module:
    """The shipped model that `architecture` describes. Read from a file, it may name no code."""
    fixed = dict(architecture)
    family = fixed.pop("name", None)
    if family not in _MODELS or named_code(architecture):
        raise UserError(f"The architecture kept for {name} is not one of this version's: {fixed}.")
    kind = _model_class(family)
    _refuse_unknown(name, options, _pretrained_options(kind))
    return _build(name, kind, fixed | options)


def _fields(kind: Any) -> dict[str, Any]:
    return {
        field.name: field.default
        for field in dataclasses.fields(kind)
        if field.init and field.name not in (*_COMMON_FIELDS, "parent", "name")
    }


def _pretrained_options(kind: Any) -> dict[str, Any]:
    return {key: value for key, value in _fields(kind).items() if key in _PRETRAINED_OPTIONS}


def _refuse_unknown(name: str, options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for option in options:
        if option not in (*known, *_COMMON_FIELDS):
            remedy = suggest(option, known) if known else "It takes none."
            raise UserError(f"The model {name} has no option model.{option}. {remedy}")


def _build(name: str, kind: Any, options: dict[str, Any]) -> nn.Module:
    import jax.numpy as jnp

    from cifar_jax.models.resnet import ResNet

    # A user's subclass inherits the checks of the shipped class's fields, but not for its own.
    shipped = [base for base in kind.__mro__ if base.__module__.startswith(__package__)]
    for option, default in _fields(shipped[0]).items() if shipped else ():
        if option in options:
            _check_option(option, options[option], default)
    # Tuples keep the module hashable when its options come back from JSON.
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}
    options["dtype"] = jnp.dtype(options.get("dtype", "float32"))
    if issubclass(kind, ResNet) and "block" in options:
        options["block"] = _block_class(options["block"])
    try:
        return kind(**options)
    except TypeError as error:
        raise UserError(f"The model {name} cannot be built: {error}.") from error


def _model_class(name: str) -> Any:
    if name in _MODELS:
        module, _, attribute = _MODELS[name].partition(":")
        return getattr(importlib.import_module(f"{__package__}.{module}"), attribute)

    from flax import linen as nn

    check_name(name)
    found = plugins.find("model.name", name)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"model.name={name} is not a subclass of flax.linen.Module.")
    fields = {field.name for field in dataclasses.fields(found)}
    if missing := [field for field in _COMMON_FIELDS if field not in fields]:
        raise UserError(f"model.name={name}: add these fields to the class: {', '.join(missing)}.")
    return found


def _block_class(block: Any) -> Any:
    from cifar_jax.models.resnet import BLOCKS, Block

    found = block
    if isinstance(block, str):
        found = plugins.find("model.block", block) if ":" in block else BLOCKS.get(block)
    if not (isinstance(found, type) and issubclass(found, Block)):
        raise UserError(
            f"model.block={block} must be {', '.join(BLOCKS)}, or package.module:Class for a "
            "subclass of cifar_jax.models.resnet.Block."
        )
    return found


def _check_option(option: str, value: Any, default: Any) -> None:
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if isinstance(default, bool):
        valid, wanted = value in (True, False), "True or False"
    elif option in ("dropout", "drop_path"):
        valid, wanted = is_number and 0 <= value < 1, "at least 0 and below 1"
    elif isinstance(default, int):
        least = min(default, 1)
        valid = isinstance(value, numbers.Integral) and int(value) >= least
        wanted = f"a whole number of at least {least}, such as {default}"
    elif option in ("width", "inner_width", "epsilon"):
        valid, wanted = is_number and value > 0, "a number above 0"
    elif isinstance(default, float):
        valid, wanted = is_number, f"a number, such as {default}"
    elif isinstance(default, tuple):
        least = 1 if default else 0  # An empty default is a list of positions, not of sizes.
        valid = isinstance(value, tuple | list) and len(value) >= least
        valid = valid and all(isinstance(n, numbers.Integral) and int(n) >= least for n in value)
        wanted = f"a tuple of whole numbers, such as {default or (0, 1)}"
    else:
        return
    if not valid:
        raise UserError(f"model.{option} must be {wanted}, not {value!r}.")
