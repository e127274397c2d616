"""Where a run's first weights come from: chance, a pretrained network, or an earlier run."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from cifar_jax import models
from cifar_jax.config import input_size
from cifar_jax.errors import UserError
from cifar_jax.inference.run import load
from cifar_jax.models.pretrained import mismatches
from cifar_jax.training.keys import Stream, stream_key
from cifar_jax.transforms.preprocess import Preprocess


@dataclasses.dataclass(frozen=True)
class Origin:
    """With no fields set, it stands for random weights."""

    variables: dict[str, Any] | None = None
    class_names: tuple[str, ...] = ()  # that the head in `variables` is for
    preprocess: Preprocess | None = None  # that the weights are used to
    architecture: dict[str, Any] | None = None  # of a pretrained network
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)


def load_origin(config: ConfigDict, class_names: tuple[str, ...]) -> Origin:
    if config.init_from:
        return _parent(config)
    if not models.is_pretrained(config.model.name):
        return Origin()
    net = models.load_pretrained(**config.model, num_classes=len(class_names))
    fingerprints = {"model.name": digest((net.variables, net.mean, net.std))}
    preprocess = Preprocess(net.mean, net.std)
    return Origin(net.variables, class_names, preprocess, net.architecture, fingerprints)


def check_fit(origin: Origin, config: ConfigDict, shapes: Any, head: tuple[str, ...]) -> None:
    """Refuse a parent whose weights, the head aside, are not those of this run's model."""
    if not config.init_from or origin.variables is None:
        return
    wanted, found = (without_head(tree, head) for tree in (shapes, origin.variables))
    if lines := mismatches(wanted, found):
        parent = load(config.init_from, model=models.named_code(config.model))
        theirs = " ".join(f"model.{key}={value}" for key, value in parent.config.model.items())
        raise UserError(
            f"init_from={config.init_from} has weights of another shape: {'; '.join(lines[:3])}"
            + f"; and {len(lines) - 3} more" * (len(lines) > 3)
            + f". Use its model, {theirs}, on inputs of side {input_size(parent.config)}."
        )


def first_variables(
    origin: Origin,
    model: nn.Module,
    head: tuple[str, ...],
    class_names: tuple[str, ...],
    seed: int,
    sample: Callable[[], np.ndarray],
) -> dict[str, Any]:
    """The origin's variables, with a fresh head for other classes. `sample` gives `init` inputs."""
    if origin.variables is not None and origin.class_names == class_names:
        return origin.variables
    fresh = _init(model.clone(axis_name=None), seed, sample())
    if origin.variables is None:
        return fresh
    return unflatten_dict(flatten_dict(fresh) | without_head(origin.variables, head))


def without_head(variables: Any, head: tuple[str, ...]) -> dict[tuple[str, ...], Any]:
    """The flattened variables of the backbone."""
    leaves = flatten_dict(variables).items()
    return {path: value for path, value in leaves if path[:-1] != ("params", *head)}


def digest(tree: Any) -> str:
    """Names arrays by their values."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        hashed.update(np.ascontiguousarray(leaf).data)
    return hashed.hexdigest()[:16]


def _parent(config: ConfigDict) -> Origin:
    run = load(config.init_from, model=models.named_code(config.model), devices=config.devices)
    if len(run.members) > 1:
        raise UserError(f"init_from={config.init_from} holds several runs. Name one inside it.")
    net, architecture = run.nets[0], run.member_folders[0].record().get("architecture")
    theirs, ours = run.config.model.name, config.model.name
    if theirs != ours and (architecture or models.is_pretrained(ours)):
        raise UserError(
            f"init_from={config.init_from} is a {theirs}, not a {ours}. Use its recipe, "
            f"{run.config.recipe}, and model.name={theirs}."
        )
    # A pretrained network's preprocessing is its own, at any size.
    alike = (run.config.preprocess, net.input_size) == (config.preprocess, input_size(config))
    preprocess = net.preprocess if alike or architecture else None
    fingerprints = {"init_from": digest(net.variables)}
    return Origin(net.variables, net.class_names, preprocess, architecture, fingerprints)


def _initialise(model: nn.Module, seed: int, inputs: jax.Array) -> dict[str, Any]:
    return dict(model.init(stream_key(seed, Stream.INIT), inputs, train=False))


_init = jax.jit(_initialise, static_argnums=0)
