"""From a config and its data to a plan of the run. Making one checks both, and writes nothing."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from cifar_jax import optim
from cifar_jax.config import input_size, is_chosen
from cifar_jax.config.settings import MAX_INT
from cifar_jax.errors import UserError
from cifar_jax.inference.net import Net, build_model
from cifar_jax.models import head as heads
from cifar_jax.models.layers import plain_xla
from cifar_jax.parallel import Devices
from cifar_jax.training import losses
from cifar_jax.training.batches import Order
from cifar_jax.training.data import TrainingData
from cifar_jax.training.origin import Origin, check_fit
from cifar_jax.training.parts import Parts
from cifar_jax.training.step import Task
from cifar_jax.transforms.augment import Augmentation
from cifar_jax.transforms.preprocess import Preprocess, check_zca_size
from cifar_jax.transforms.views import view_set

SMALL_BATCH_PIXELS = 2**17  # of a batch that fits in memory whatever the model
# What a step holds for each value that a layer puts out: that value, those inside the layer, and
# their gradients. Measured on CPUs, and rounded up.
BYTES_PER_ACTIVATION = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    config: ConfigDict
    data: TrainingData
    origin: Origin
    devices: Devices
    order: Order
    microbatches: int
    task: Task  # at the full input size
    head: tuple[str, ...]  # the classifier's path in the parameters
    class_weights: np.ndarray

    @property
    def model(self) -> nn.Module:
        """The model as prediction uses it, outside the devices' mapped axis."""
        return self.task.model.clone(axis_name=None)

    @property
    def total_steps(self) -> int:
        """The length of the schedule."""
        steps = self.config.train.epochs * self.order.steps
        return math.ceil(round(steps, 6) or steps)  # rounded, since 0.07 * 100 exceeds 7

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.config.train.max_steps or MAX_INT)

    @property
    def shapes(self) -> dict[str, Any]:
        return variable_shapes(self.model, self.task.input_size)

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes["params"]))

    @property
    def sizes(self) -> list[int]:
        """The model's input side in each equal stage of the run."""
        shares = self.config.train.resize or [1]
        return [max(round(share * self.task.input_size), 1) for share in shares]

    def net(self, variables: dict[str, Any], preprocess: Preprocess) -> Net:
        data, size = self.data, self.task.input_size
        return Net(
            self.model, variables, preprocess, data.class_names, data.decoding, size, self.devices
        )


def make_plan(
    config: ConfigDict, data: TrainingData, origin: Origin, parts: Parts, devices: Devices
) -> Plan:
    size, classes = input_size(config), len(data.class_names)
    if config.preprocess.zca:
        check_zca_size(size, size)
    model = build_model(config, classes, devices.dtype(config.precision), origin.architecture)
    shapes = variable_shapes(model, size)
    head = _head_path(config, model, size)
    check_fit(origin, config, shapes, head)
    frozen = _frozen_paths(config, list(flatten_dict(shapes["params"])), head)

    order = Order(
        config.seed,
        len(data.train),
        len(windows_of(config, config.augment.views)),
        config.train.batch_size,
        len(data.extra or ()),
        config.data.extra_slots if data.extra else 0,
        config.data.noise_slots,
    )
    microbatches = config.train.accumulate or _enough_microbatches(model, size, order, devices)
    microbatches = min(microbatches, order.batch_size)
    layers = heads.layer_order(model, _blank(size)) if config.optimizer.layer_decay < 1 else ()
    options = {k: v for k, v in config.optimizer.items() if k not in ("name", "learning_rate")}
    task = Task(
        model=model.clone(axis_name=devices.axis_name),
        input_size=size,
        augment=Augmentation(**{**config.augment, "custom": parts.augment}),
        loss=parts.loss,
        optimizer=_optimizer(parts.optimizer, head=head, layers=tuple(layers), **options),
        label_smoothing=config.loss.label_smoothing,
        ema=config.train.ema,
        frozen=frozen,
        freeze_statistics=config.train.freeze_statistics,
        has_padding=order.batch_size % (microbatches * len(devices)) != 0,
        has_noise=config.data.noise_slots > 0,
    )
    weights = losses.class_weights(config.loss.class_weights, data.train.labels, classes)
    plan = Plan(config, data, origin, devices, order, microbatches, task, head, weights)
    _check(plan)
    return plan


@functools.lru_cache(maxsize=16)
def variable_shapes(model: nn.Module, size: int) -> dict[str, Any]:
    return dict(heads.variable_shapes(model, _blank(size)))


def windows_of(config: ConfigDict, views: str) -> np.ndarray:
    return view_set(views, image_size=config.data.image_size, crop=config.augment.crop).windows


@functools.lru_cache(maxsize=16)  # so that folds and seeds share a compiled step
def _optimizer(name: Any, **options: Any) -> Callable[[Any], optax.GradientTransformation]:
    return functools.partial(optim.create_optimizer, name, **options)


def _head_path(config: ConfigDict, model: nn.Module, size: int) -> tuple[str, ...]:
    """A user's model needs a head that we can find only if some setting speaks of it."""
    try:
        return heads.head_path(model, _blank(size))
    except UserError:
        if config.init_from or config.train.fit_head or config.optimizer.name == "muon":
            raise
        return ("head",)


def _frozen_paths(
    config: ConfigDict, paths: list[tuple[str, ...]], head: tuple[str, ...]
) -> frozenset[tuple[str, ...]]:
    """Also refuses any pattern among the `optimizer.*` settings that names nothing."""
    patterns = {
        "rate_factors": [pattern for pattern, _ in config.optimizer.rate_factors],
        "frozen": config.optimizer.frozen,
        "muon_excluded": config.optimizer.muon_excluded,
    }
    for key, pattern in ((name, each) for name in patterns for each in patterns[name]):
        if not any(optim.matches(pattern, path, head) for path in paths):
            modules = ", ".join(dict.fromkeys(path[0] for path in paths))
            raise UserError(
                f"optimizer.{key} has the pattern {pattern}, which matches no parameter. Names "
                f"look like {'/'.join(paths[0])}. Choose from: backbone, {modules}."
            )
    frozen = {p for p in paths if any(optim.matches(each, p, head) for each in patterns["frozen"])}
    if len(frozen) == len(paths):
        raise UserError(
            "optimizer.frozen matches every parameter. To train the head, use backbone."
        )
    return frozenset(frozen)


def _enough_microbatches(model: nn.Module, size: int, order: Order, devices: Devices) -> int:
    """The fewest into which a batch must be cut for its activations to fit in memory."""
    if order.batch_size * size**2 <= SMALL_BATCH_PIXELS:
        return 1
    fitting = devices.activation_bytes() // (BYTES_PER_ACTIVATION * _activations(model, size))
    return math.ceil(order.batch_size / max(fitting, 1))


@functools.lru_cache(maxsize=16)
def _activations(model: nn.Module, size: int) -> int:
    """How many values the model's layers put out for one image."""

    def outputs(variables: Any) -> Any:
        return model.apply(variables, _blank(size), train=False, capture_intermediates=True)[1]

    with plain_xla():
        captured = jax.eval_shape(outputs, variable_shapes(model, size))
    return sum(leaf.size for leaf in jax.tree.leaves(captured))


def _check(plan: Plan) -> None:
    config = plan.config
    if any(variable_shapes(plan.model, size) != plan.shapes for size in plan.sizes):
        raise UserError(
            f"{config.model.name} takes one input size only, so it cannot use train.resize. "
            "Set train.resize=() or choose a model that ends in global pooling."
        )
    if plan.total_steps > MAX_INT:
        raise UserError(f"The run would take over {MAX_INT:,} steps. Lower train.epochs.")
    freezes = config.train.freeze_statistics and is_chosen(config, "train.freeze_statistics")
    if freezes and "batch_stats" not in plan.shapes:
        raise UserError(
            f"train.freeze_statistics would have no effect, because {config.model.name} has no "
            "BatchNorm. Remove it."
        )


def _blank(size: int) -> np.ndarray:
    return np.zeros((1, size, size, 3), np.float32)
