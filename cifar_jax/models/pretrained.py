"""Pretrained networks, from timm's repositories on Hugging Face or from a folder."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from cifar_jax.errors import UserError
from cifar_jax.models import hub, timm_format
from cifar_jax.models.head import variable_shapes
from cifar_jax.models.registry import build_pretrained

Leaves = dict[tuple[str, ...], Any]


class Pretrained(NamedTuple):
    """A network with its weights. It takes `(images - mean) / std`, for images in [0, 1]."""

    model: nn.Module
    variables: dict[str, Any]
    mean: np.ndarray  # float32 [3]
    std: np.ndarray  # float32 [3]
    image_size: int  # the side that it was trained at
    architecture: dict[str, Any]  # JSON, from which `create_model` builds it without the files


def load_pretrained(
    name: str | os.PathLike[str], *, num_classes: int | None = None, **options: Any
) -> Pretrained:
    """Reads a network and its weights. Only files that are not yet on disk are downloaded.

    Args:
        name: An id such as `timm/resnet18.a1_in1k`, or a folder with that repository's files.
        num_classes: Gives it a new head of zeros, or with 0 none. By default it keeps its own,
            and a network that has none gives its features.
        **options: `dtype` and `axis_name` as in `create_model`, `drop_path`, and a ViT's `pool`,
            which is `both` under a new head.
    """
    name = os.fspath(name)
    config = hub.read_config(name)
    family = timm_format.find_family(name, config)  # before the large download
    mean, std, image_size = _input_of(name, config["pretrained_cfg"])
    arrays = hub.read_weights(name)
    try:
        architecture = {"name": family.model, **family.options(arrays, config)}
        found = timm_format.translate(family, arrays)
    except (KeyError, ValueError, IndexError) as error:
        raise UserError(
            f"The weights of {name} are not those of a {config['architecture']}: {error!r}. "
            f"Take {hub.CONFIG} and {hub.WEIGHTS} from the same repository."
        ) from error

    if num_classes and family.model == "vit":
        architecture["pool"] = "both"  # A new head fits better on these than on the token alone.
    own_classes = found.get(("params", "head", "kernel"), np.empty(0)).shape[-1]
    classes = own_classes if num_classes is None else num_classes
    model = build_pretrained(name, architecture, num_classes=classes, **options)
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.float32)
    wanted = flatten_dict(variable_shapes(model, images))
    if num_classes is not None:
        found = {path: array for path, array in found.items() if path[1] != "head"}
        found |= {p: np.zeros(s.shape, s.dtype) for p, s in wanted.items() if p[1] == "head"}
    if differences := mismatches(wanted, found):
        raise UserError(
            f"The weights of {name} do not fit a {config['architecture']}. Take {hub.CONFIG} and "
            f"{hub.WEIGHTS} from the same repository.\n  " + "\n  ".join(differences)
        )
    variables = unflatten_dict({path: jax.device_put(array) for path, array in found.items()})
    return Pretrained(model, variables, mean, std, image_size, architecture)


def mismatches(wanted: Leaves, found: Leaves) -> list[str]:
    """A line for each leaf of two flattened trees that only one has, or whose shapes differ."""
    lines = []
    for path in sorted(wanted.keys() | found.keys()):
        name = "/".join(path)
        if path not in found:
            lines.append(f"{name} is missing")
        elif path not in wanted:
            lines.append(f"{name} has no place in the model")
        elif found[path].shape != wanted[path].shape:
            lines.append(f"{name} has shape {found[path].shape}, not {wanted[path].shape}")
    return lines


def _input_of(name: str, facts: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, int]:
    """The mean, deviation and side of the images that the weights were trained on."""
    try:
        mean, std = (np.array(facts[key], np.float32).reshape(3) for key in ("mean", "std"))
        return mean, std, int(facts["input_size"][-1])
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise UserError(
            f"The {hub.CONFIG} of {name} must give input_size, and a mean and std for each of "
            f"three colours, under pretrained_cfg: {error!r}."
        ) from error
