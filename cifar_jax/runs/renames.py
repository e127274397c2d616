"""Format 1 numbered the layers of `resnet18` and `wrn_28_10`, where today they are in blocks."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from cifar_jax.models.wide_resnet import STAGES, STEM_FEATURES, WideResNet

Path = tuple[str, ...]


def from_format_1(tree: Any, model: Mapping[str, Any]) -> Any:
    """Gives today's names to the layers, wherever in the tree they are: in optax's states too.

    `model` is the run's `model.*` keys. For other models, the tree is returned as it is.
    """
    return _rename(tree, _renames(model))


def to_format_1(tree: Any, model: Mapping[str, Any]) -> Any:
    """The reverse of `from_format_1`. JAX sorts names, so this gives format 1's order of leaves."""
    return _rename(tree, {new: old for old, new in _renames(model).items()})


def _rename(tree: Any, renames: dict[Path, Path]) -> Any:
    first_keys = {path[0] for path in renames}

    def holds_layers(node: Any) -> bool:
        return isinstance(node, dict) and not first_keys.isdisjoint(node)

    def rename(node: Any) -> Any:
        if not holds_layers(node):
            return node
        leaves = flatten_dict(node).items()
        return unflatten_dict({(*renames.get(p[:-1], p[:-1]), p[-1]): leaf for p, leaf in leaves})

    return jax.tree.map(rename, tree, is_leaf=holds_layers) if renames else tree


def _renames(model: Mapping[str, Any]) -> dict[Path, Path]:
    """Format 1 counted each kind of layer in the order in which they ran."""
    layers = {"resnet18": _resnet18(), "wrn_28_10": _wide_resnet(model)}.get(model["name"], ())
    counters = {"Conv": itertools.count(), "BatchNorm": itertools.count()}
    kinds = {path: "BatchNorm" if "norm" in path[-1] else "Conv" for path in layers}
    return {(f"{kind}_{next(counters[kind])}",): path for path, kind in kinds.items()}


def _resnet18() -> Iterator[Path]:
    yield from (("stem", "conv1"), ("stem", "norm1"))
    for stage, index in itertools.product(range(4), range(2)):
        shortcut = ["shortcut_conv", "shortcut_norm"] if stage > 0 and index == 0 else []
        for layer in ("conv1", "norm1", "conv2", "norm2", *shortcut):
            yield f"block{stage}_{index}", layer


def _wide_resnet(model: Mapping[str, Any]) -> Iterator[Path]:
    net = WideResNet(1, **{key: model[key] for key in ("depth", "width") if key in model})
    yield ("stem",)
    for stage, (features, stride) in enumerate(STAGES):
        for index in range((net.depth - 4) // 6):
            reshapes = index == 0 and (stride > 1 or net.scaled(features) != STEM_FEATURES)
            for layer in ("norm1", *["shortcut_conv"] * reshapes, "conv1", "norm2", "conv2"):
                yield f"block{stage}_{index}", layer
    yield ("norm",)
