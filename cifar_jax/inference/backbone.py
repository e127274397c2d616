"""The features that a frozen net gives a split, through the feature cache."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from cifar_jax.data import Decoding, Split
from cifar_jax.inference.feature_cache import cached_features
from cifar_jax.inference.net import Net
from cifar_jax.models import load_pretrained
from cifar_jax.parallel import Devices
from cifar_jax.transforms.preprocess import Preprocess

_NOT_IN_FEATURES = ("num_classes", "axis_name", "dropout", "drop_path", "parent", "name")


def load_backbone(name: str, decoding: Decoding) -> Net:
    """A pretrained net without its head, on all of this host's devices."""
    devices = Devices.select(0).local
    net = load_pretrained(name, num_classes=0, dtype=devices.dtype("auto"))
    preprocess = Preprocess(net.mean, net.std)
    return Net(net.model, net.variables, preprocess, (), decoding, decoding.image_size, devices)


def backbone_features(net: Net, split: Split, *, mirrored: bool = False) -> np.ndarray:
    """float32 [N, F] of a shipped model. Nets that differ only in their heads share the cache."""
    return cached_features(split, net.features, _identity(net), mirrored=mirrored)


def _identity(net: Net) -> list[Any]:
    params = {key: value for key, value in net.variables["params"].items() if key != "head"}
    arrays, layout = jax.tree.flatten(({**net.variables, "params": params}, net.preprocess))
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    options = {
        field.name: str(getattr(net.model, field.name))
        for field in dataclasses.fields(net.model)
        if field.name not in _NOT_IN_FEATURES
    }
    options["dtype"] = np.dtype(net.model.dtype).name
    return [type(net.model).__name__, options, str(layout), digest.hexdigest(), net.input_size]
