"""What runs on the devices: augment, preprocess, model, loss, optimizer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from cifar_jax import metrics
from cifar_jax.models.layers import batch_statistics
from cifar_jax.optim import create_optimizer
from cifar_jax.parallel import Devices, device_key, total
from cifar_jax.training.batches import NOISE, Batch
from cifar_jax.training.keys import Stream, stream_key
from cifar_jax.transforms.augment import Augmentation, Draw
from cifar_jax.transforms.preprocess import Preprocess

# float16 gradients underflow unless the loss is scaled up. The scale halves when they overflow
# instead, and otherwise creeps up, doubling in about 2,000 steps.
FIRST_LOSS_SCALE = 2.0**15
LOSS_SCALE_GROWTH = 1.00035


class TrainState(NamedTuple):
    """The same on every device, and without a device axis."""

    step: jax.Array
    params: Any
    model_state: dict[str, Any]  # every other collection, such as batch_stats
    optimizer_state: optax.OptState
    average: Any  # the moving average of params, or None
    loss_scale: jax.Array


@dataclass(frozen=True)
class Method:
    """All that is fixed when the step compiles. Seeds, rates and data are arguments instead."""

    model: nn.Module
    augmentation: Augmentation
    loss: tuple[tuple[str, Any], ...]  # keywords of metrics.objective
    optimizer: tuple[tuple[str, Any], ...]  # keywords of create_optimizer, but for the rate
    ema: float
    padded: bool  # whether some rows of each batch only even out the devices
    noise: bool
    devices: Devices

    def optimizer_at(self, rate: Any) -> optax.GradientTransformation:
        return create_optimizer(learning_rate=rate, **dict(self.optimizer))


def first_state(method: Method, variables: dict[str, Any]) -> TrainState:
    params = variables["params"]
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=params,
        model_state={name: value for name, value in variables.items() if name != "params"},
        optimizer_state=method.optimizer_at(1.0).init(params),
        average=jax.tree.map(jnp.copy, params) if method.ema else None,
        loss_scale=jnp.float32(FIRST_LOSS_SCALE),
    )


@functools.lru_cache(maxsize=8)  # folds and seeds share one compilation
def compile_steps(method: Method, size: int) -> Callable[..., Any]:
    """`train_steps` on every device, for model inputs of side `size`."""
    return method.devices.map(functools.partial(train_steps, method, size), donate=True)


def train_steps(
    method: Method,
    size: int,
    shard: tuple[Batch, jax.Array],
    state: TrainState,
    preprocess: Preprocess,
    seed: jax.Array,
    epoch: jax.Array,
    rates: jax.Array,
) -> tuple[TrainState, jax.Array, jax.Array]:
    """One step for each batch in a stack; returns the state, the metric sums and the votes.

    Votes are the hosts' wishes to save or stop. Summed here, they reach all hosts at one step.
    """
    stack, votes = shard

    def step(state: TrainState, item: tuple[Batch, jax.Array]) -> tuple[TrainState, jax.Array]:
        return train_step(method, size, state, *item, preprocess, seed, epoch)

    state, sums = _scan(step, state, (stack, rates))
    return state, *total((sums.sum(0), votes), method.devices.axis_name)


def train_step(
    method: Method,
    size: int,
    state: TrainState,
    batch: Batch,
    rate: jax.Array,
    preprocess: Preprocess,
    seed: jax.Array,
    epoch: jax.Array,
) -> tuple[TrainState, jax.Array]:
    """One update from this device's rows, which have the leading axes [parts, rows]."""
    model, axis_name = method.model, method.devices.axis_name
    scaled = jnp.dtype(model.dtype) == jnp.float16
    scale = state.loss_scale if scaled else 1.0
    count = total(batch.mask.sum(), axis_name)
    step_key = jax.random.fold_in(stream_key(seed, Stream.STEP), state.step)
    shared_key = jax.random.fold_in(stream_key(seed, Stream.BATCH), state.step)

    def loss_of(params: Any, model_state: Any, part: Batch, part_key: jax.Array) -> Any:
        _, own_key = jax.random.split(part_key)
        augment_key, noise_key, dropout_key = jax.random.split(device_key(own_key, axis_name), 3)
        pixels = part.images
        if method.noise:
            noise = jax.random.bits(noise_key, pixels.shape, jnp.uint8)
            pixels = jnp.where((part.index == NOISE)[:, None, None, None], noise, pixels)
        draw = Draw(
            part.view, part.index, epoch, part.mask, shared_key, stream_key(seed, Stream.IMAGE)
        )
        targets = metrics.soft_targets(part.labels, model.num_classes)
        images, targets = method.augmentation(augment_key, pixels, targets, draw=draw, size=size)

        with batch_statistics(mask=part.mask if method.padded else None):
            logits, updated = model.apply(
                {"params": params, **model_state},
                preprocess(images),
                train=True,
                rngs={"dropout": dropout_key},
                mutable=["batch_stats"],
            )
        logits = jnp.asarray(logits, jnp.float32)
        losses = metrics.objective(logits, targets, **dict(method.loss))
        # This device's part of the global mean, so the gradients only need summing.
        loss = jnp.where(part.mask, losses, 0).sum() / count
        sums = metrics.batch_sums(logits, targets, part.mask & (part.labels >= 0))
        return loss * scale, ({**model_state, **updated}, sums)

    def accumulate(carry: Any, item: tuple[Batch, jax.Array]) -> tuple[Any, jax.Array]:
        gradients, model_state = carry
        more, (model_state, sums) = jax.grad(loss_of, has_aux=True)(
            state.params, model_state, *item
        )
        return (optax.tree.add(gradients, more), model_state), sums

    start = optax.tree.zeros_like(state.params), state.model_state
    part_keys = jax.random.split(step_key, len(batch.mask))
    (gradients, model_state), sums = _scan(accumulate, start, (batch, part_keys))
    gradients = optax.tree.scale(1 / scale, total(gradients, axis_name))

    updates, optimizer_state = method.optimizer_at(rate).update(
        gradients, state.optimizer_state, state.params
    )
    params = optax.apply_updates(state.params, updates)
    average = None
    if method.ema:  # a short memory at first, or the random start would linger
        decay = jnp.minimum(method.ema, state.step / (state.step + 10))
        average = optax.incremental_update(params, state.average, 1 - decay)
    new = TrainState(state.step, params, model_state, optimizer_state, average, state.loss_scale)

    if scaled:
        finite = all_finite(gradients)
        new = optax.tree.where(finite, new, state)
        new = new._replace(loss_scale=scale * jnp.where(finite, LOSS_SCALE_GROWTH, 0.5))
    return new._replace(step=state.step + 1), sums.sum(0)


def all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


@functools.lru_cache(maxsize=8)
def compile_calibration(model: nn.Module, devices: Devices) -> Callable[..., Any]:
    """Fold one more batch into BatchNorm's statistics, as a plain mean over the batches so far.

    Running statistics describe weights of some steps ago, and never describe averaged weights.
    """

    def calibrate(shard: Any, batch_stats: Any, variables: Any, seen: jax.Array) -> Any:
        images, mask = shard
        with batch_statistics(mask=mask, momentum=seen / (seen + 1)):
            _, updated = model.apply(
                {**variables, "batch_stats": batch_stats},
                images,
                train=True,
                rngs={"dropout": jax.random.key(0)},
                mutable=["batch_stats"],
            )
        return updated["batch_stats"]

    return devices.map(calibrate)


def _scan(function: Callable[[Any, Any], Any], carry: Any, items: Any) -> tuple[Any, Any]:
    """`lax.scan`, with no loop around a single item: on CPUs, loops can slow convolutions."""
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.lax.scan(function, carry, items)
    carry, output = function(carry, jax.tree.map(lambda leaf: leaf[0], items))
    return carry, output[None]
