"""From a config and data to what the loop needs: method, order, preprocessing, first weights."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from cifar_jax.config import input_size, split_settings
from cifar_jax.data import Dataset, Split, load_dataset, split_dataset
from cifar_jax.errors import UserError
from cifar_jax.inference.classifier import Classifier, build_model, chunk_size, chunks, view_inputs
from cifar_jax.inference.run import load, match_classes
from cifar_jax.models.head import head_path
from cifar_jax.parallel import Devices
from cifar_jax.training.batches import Order
from cifar_jax.training.keys import Stream, stream_key
from cifar_jax.training.step import Method, TrainState, first_state
from cifar_jax.transforms.augment import Augmentation
from cifar_jax.transforms.preprocess import Preprocess, check_zca_size, fit_preprocess
from cifar_jax.transforms.views import view_set

MOST_FITTED_EXAMPLES = 200_000  # over 100 for each feature of a 24x24 ZCA
MOST_SAMPLE_PIXELS = 2**24


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run as it follows from its config and data. Making one checks them, and writes nothing."""

    config: ConfigDict
    data: Dataset
    extra: Split | None
    fingerprints: dict[str, str]
    order: Order
    parts: int  # of each batch, whose gradients are accumulated
    method: Method

    @property
    def total_steps(self) -> int:
        return math.ceil(round(self.config.train.epochs * self.order.steps, 6))

    @property
    def parameters(self) -> int:
        shapes = variable_shapes(self.method.model, input_size(self.config))
        return sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))

    @property
    def sizes(self) -> list[int]:
        """The model's input side in each equal stage of the run."""
        return [round(share * input_size(self.config)) for share in self.config.train.resize or [1]]

    @property
    def augmented_views(self) -> np.ndarray:
        return _windows(self.config, self.config.augment.views)


def make_plan(config: ConfigDict, devices: Devices) -> Plan:
    source = load_dataset(config.data.source, config.data.image_size)
    data = split_dataset(source, **split_settings(config))
    assert data.train is not None
    fingerprints = {"data.source": source.fingerprint}
    extra = None
    if config.data.extra:
        more = load_dataset(config.data.extra, config.data.image_size)
        if more.train is None:
            raise UserError(f"data.extra={config.data.extra} has no training images. Add some.")
        extra = match_classes(more.train, more.class_names, data.class_names)
        fingerprints["data.extra"] = more.fingerprint

    order = Order(
        config.seed,
        len(data.train),
        len(_windows(config, config.augment.views)),
        config.train.batch_size,
        len(extra or ()),
        config.data.extra_slots,
        config.data.noise_slots,
    )
    if config.preprocess.zca:
        check_zca_size(input_size(config), input_size(config))
    model = build_model(config, len(data.class_names), devices.dtype(config.precision))
    optimizer = config.optimizer.to_dict()
    del optimizer["learning_rate"]
    if optimizer["name"] == "muon":
        optimizer["head"] = head_path(model, _blank(input_size(config)))
    parts = min(config.train.accumulate, order.batch_size)
    method = Method(
        model=model.clone(axis_name=devices.axis_name),
        augmentation=Augmentation(**config.augment),
        loss=tuple(config.loss.items()),
        optimizer=tuple(optimizer.items()),
        ema=config.train.ema,
        padded=order.batch_size % (parts * len(devices)) != 0,
        noise=config.data.noise_slots > 0,
        devices=devices,
    )
    plan = Plan(config, data, extra, fingerprints, order, parts, method)
    shapes = [variable_shapes(model, size) for size in {input_size(config), *plan.sizes}]
    if any(other != shapes[0] for other in shapes):
        raise UserError(
            f"{config.model.name} takes one input size only, so it cannot use train.resize. "
            "Set train.resize=() or choose a model that ends in global pooling."
        )
    return plan


@functools.lru_cache(maxsize=16)
def variable_shapes(model: nn.Module, size: int) -> dict[str, Any]:
    return jax.eval_shape(functools.partial(_init, model.clone(axis_name=None)), 0, _blank(size))


def fit_preprocessing(plan: Plan, parent: Classifier | None) -> Preprocess:
    """Fit on training images alone. Fine-tuning keeps what the parent's weights are used to."""
    config, train = plan.config, plan.data.train
    assert train is not None
    size = input_size(config)
    if parent and (parent.config.preprocess, parent.input_size) == (config.preprocess, size):
        return parent.fitted

    def batches() -> Iterator[jax.Array]:
        windows = plan.augmented_views
        examples = _spread(len(train) * len(windows), MOST_FITTED_EXAMPLES)
        for chunk in chunks(len(examples), chunk_size(train.image_size)):
            index, view = np.divmod(examples[chunk], len(windows))
            yield view_inputs(train.take(index), windows[view], None, size)

    return fit_preprocess(batches, **config.preprocess)


def sample_inputs(plan: Plan, preprocess: Preprocess) -> np.ndarray:
    """Plain training images as the model gets them, to fit its stem and BatchNorm statistics."""
    train = plan.data.train
    assert train is not None
    count = min(np.clip(len(train) // 48, 512, 1024), MOST_SAMPLE_PIXELS // train.image_size**2)
    index = _spread(len(train), int(count))
    np.random.default_rng(0).shuffle(index)  # sources are often sorted by class
    window = _windows(plan.config, "plain")[0]
    return np.asarray(view_inputs(train.take(index), window, preprocess, input_size(plan.config)))


def load_parent(plan: Plan) -> Classifier | None:
    """The run that `init_from` names, once it is known to fit this run's model."""
    config = plan.config
    if not config.init_from:
        return None
    parent, *others = load(config.init_from, model=config.model.name).members
    if others:
        raise UserError(f"init_from={config.init_from} holds several runs. Name one inside it.")
    _inherit(plan, parent, variable_shapes(plan.method.model, input_size(config)))
    return parent


def initial_state(plan: Plan, inputs: np.ndarray, parent: Classifier | None) -> TrainState:
    model = plan.method.model.clone(axis_name=None)
    variables = _init(model, plan.config.seed, inputs)
    if parent:
        variables = _inherit(plan, parent, variables)
    return _first_state(plan.method, variables)


def _inherit(plan: Plan, parent: Classifier, fresh: dict[str, Any]) -> dict[str, Any]:
    """The parent's variables, with the fresh head if the classes differ."""
    new, old = traverse_util.flatten_dict(fresh), traverse_util.flatten_dict(parent.variables)
    if parent.class_names != plan.data.class_names:
        model = plan.method.model.clone(axis_name=None)
        head = ("params", *head_path(model, _blank(input_size(plan.config))))
        old.update({path: value for path, value in new.items() if path[:-1] == head})
    if {path: v.shape for path, v in new.items()} != {path: v.shape for path, v in old.items()}:
        theirs = " ".join(f"model.{key}={value}" for key, value in parent.config.model.items())
        raise UserError(
            f"init_from={plan.config.init_from} has weights of another shape. Use its model: "
            f"{theirs}, on inputs of side {parent.input_size}."
        )
    return traverse_util.unflatten_dict(old)


_first_state = jax.jit(first_state, static_argnums=0, donate_argnums=1)


@functools.partial(jax.jit, static_argnums=0)
def _init(model: nn.Module, seed: int, inputs: jax.Array) -> dict[str, Any]:
    return dict(model.init(stream_key(seed, Stream.INIT), inputs, train=False))


def _windows(config: ConfigDict, views: str) -> np.ndarray:
    return view_set(views, image_size=config.data.image_size, crop=config.augment.crop).windows


def _spread(count: int, most: int) -> np.ndarray:
    """All numbers below `count`, or a fixed sample of `most` of them, in order."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _blank(size: int) -> np.ndarray:
    return np.zeros((1, size, size, 3), np.float32)
