"""The features that a frozen net gives a split, through the feature cache."""

import dataclasses
import functools
import hashlib
from typing import Any

import jax
import numpy as np

from cifar_jax.data import Decoding, Split
from cifar_jax.inference.ensemble import Views
from cifar_jax.inference.feature_cache import cached_features
from cifar_jax.inference.net import Net
from cifar_jax.models import load_pretrained
from cifar_jax.parallel import Devices
from cifar_jax.transforms.preprocess import Preprocess

_NOT_IN_FEATURES = ("num_classes", "axis_name", "dropout", "drop_path", "parent", "name")


class Backbone:
    """All of a net but its head. Nets that differ only in their heads share their features."""

    def __init__(self, net: Net) -> None:
        self._net, self._identity = net, _identity(net)

    @classmethod
    def pretrained(cls, name: str, decoding: Decoding) -> "Backbone":
        """The one on which training would fit a new head, on all of this host's devices."""
        devices = Devices.select(0).local
        net = load_pretrained(name, num_classes=1, dtype=devices.dtype("auto"))
        preprocess, size = Preprocess(net.mean, net.std), decoding.image_size
        return cls(Net(net.model, net.variables, preprocess, (), decoding, size, devices))

    def features(self, split: Split, window: np.ndarray | None = None) -> np.ndarray:
        """float32 [N, F], through a view's window [4], which may mirror, or of the centre crop."""
        window = Views().of(self._net).windows[0] if window is None else window
        compute = functools.partial(self._net.features, window=window)
        return cached_features(split, compute, [self._identity, window.tolist()])


def _identity(net: Net) -> list[Any]:
    params = {key: value for key, value in net.variables["params"].items() if key != "head"}
    arrays, layout = jax.tree.flatten(({**net.variables, "params": params}, net.preprocess))
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    options = {
        field.name: str(getattr(net.model, field.name))
        for field in dataclasses.fields(net.model)
        if field.name not in _NOT_IN_FEATURES
    }
    options["dtype"] = np.dtype(net.model.dtype).name
    return [type(net.model).__qualname__, options, str(layout), digest.hexdigest(), net.input_size]
