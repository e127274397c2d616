"""One step of training, as each device runs it. docs/step.md walks through this file."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from cifar_jax.metrics import Sums
from cifar_jax.models.layers import batch_statistics
from cifar_jax.parallel import device_key, total
from cifar_jax.training.batches import Batch
from cifar_jax.training.keys import Stream, stream_key
from cifar_jax.training.losses import Loss, score_sums, soft_targets
from cifar_jax.transforms.augment import Augmentation, Draw, named_key
from cifar_jax.transforms.preprocess import Preprocess

# float16 gradients underflow unless the loss is scaled up. The scale halves when they overflow
# instead, and otherwise creeps up, doubling in about 2,000 steps. Flax's DynamicScale does the
# like, but around a single gradient, which leaves no room for microbatches.
FIRST_LOSS_SCALE = 2.0**15
LOSS_SCALE_GROWTH = 1.00035


@dataclass(frozen=True)
class Task:
    """All that is fixed when the step compiles."""

    model: nn.Module
    input_size: int
    augment: Augmentation
    loss: Loss
    optimizer: Callable[[Any], optax.GradientTransformation]  # of the learning rate
    label_smoothing: float = 0.0
    ema: float = 0.0
    frozen: frozenset[tuple[str, ...]] = frozenset()  # the paths of parameters that never change
    freeze_statistics: bool = False
    has_padding: bool = False
    has_noise: bool = False


class Context(NamedTuple):
    """The step's other inputs. They are arrays, so changing them compiles nothing."""

    preprocess: Preprocess
    class_weights: Any  # float32 [C]
    seed: Any
    epoch: Any


class TrainState(NamedTuple):
    """What a step changes. It is the same on every device."""

    step: jax.Array
    params: Any
    model_state: dict[str, Any]  # every other collection, such as batch_stats
    optimizer_state: optax.OptState
    ema: Any  # the exponential moving average of params, or None
    loss_scale: jax.Array


class Examples(NamedTuple):
    """A microbatch as the model and the loss take it."""

    inputs: jax.Array  # float32 [n, size, size, 3], augmented and preprocessed
    targets: jax.Array  # float32 [n, C], each row summing to 1
    weights: jax.Array  # float32 [n], of each loss; 0 for padding
    real: jax.Array  # bool [n], false for padding
    scored: jax.Array  # float32 [n], 1 where the example has a class and so counts in accuracy
    dropout_key: jax.Array


class Metrics(NamedTuple):
    sums: Sums
    spread: jax.Array  # of the logits; 0 if the net gives every image the same answer


def train_step(
    task: Task, context: Context, state: TrainState, batch: Batch, rate: jax.Array
) -> tuple[TrainState, Metrics]:
    """One update from this device's share of a batch, whose leading axes are [microbatches, n]."""
    devices = task.model.axis_name
    key = device_key(stream_key(context.seed, Stream.STEP, state.step), devices)
    prepare = functools.partial(prepare_batch, task, context, state.step)
    examples = each(prepare, batch, jax.random.split(key, len(batch.weights)))

    gradients, model_state, metrics = accumulate(task, state, examples)
    # Each device has the gradient of a sum over its examples. This makes it the batch's mean.
    gradients, count = total((gradients, batch.weights.sum()), devices)
    gradients = optax.tree.scale(1 / count, gradients)
    return apply_update(task, state, gradients, model_state, rate), metrics


def prepare_batch(
    task: Task, context: Context, step: jax.Array, batch: Batch, key: jax.Array
) -> Examples:
    """From a microbatch's uint8 pixels and labels to the model's inputs and soft targets."""
    pixels, real = batch.images, batch.weights > 0
    if task.has_noise:
        noise = jax.random.bits(named_key(key, "noise"), pixels.shape, jnp.uint8)
        pixels = jnp.where(batch.is_noise[:, None, None, None], noise, pixels)
    batch_key = stream_key(context.seed, Stream.BATCH, step)
    run_key = stream_key(context.seed, Stream.IMAGE)
    draw = Draw(batch.view, batch.index, context.epoch, real, batch_key, run_key)
    targets = soft_targets(batch.labels, task.model.num_classes)
    images, targets = task.augment(key, pixels, targets, draw=draw, size=task.input_size)
    return Examples(
        inputs=context.preprocess(images),
        targets=targets,
        weights=batch.weights * (targets * context.class_weights).sum(-1),
        real=real,
        scored=batch.weights * (batch.labels >= 0),
        dropout_key=named_key(key, "dropout"),
    )


def loss_fn(
    params: Any, model_state: Any, task: Task, examples: Examples, scale: Any
) -> tuple[jax.Array, tuple[Any, Metrics]]:
    """The weighted sum of a microbatch's losses, with the new batch statistics and the metrics."""
    mask = examples.real if task.has_padding else None
    with batch_statistics(mask=mask, frozen=task.freeze_statistics):
        logits, updated = task.model.apply(
            {"params": _stop_frozen(params, task.frozen), **model_state},
            examples.inputs,
            train=True,
            rngs={"dropout": examples.dropout_key},
            mutable=["batch_stats"],
        )
    logits = jnp.asarray(logits, jnp.float32)
    losses = task.loss(logits, optax.smooth_labels(examples.targets, task.label_smoothing))
    loss = jnp.where(examples.real, examples.weights * losses, 0).sum()
    metrics = Metrics(score_sums(logits, examples.targets, examples.scored), _spread(logits))
    return loss * scale, ({**model_state, **updated}, metrics)


def accumulate(task: Task, state: TrainState, examples: Examples) -> tuple[Any, Any, Metrics]:
    """Add up the microbatches' gradients. Only one microbatch's activations exist at a time."""
    # Over the batch's size, so that what flows back is as large as for a mean loss.
    scale = (state.loss_scale if _is_float16(task) else 1.0) / examples.weights.size

    def add(carry: Any, microbatch: Examples) -> tuple[Any, Metrics]:
        gradients, model_state = carry
        more, (model_state, metrics) = jax.grad(loss_fn, has_aux=True)(
            state.params, model_state, task, microbatch, scale
        )
        return (optax.tree.add(gradients, more), model_state), metrics

    start = optax.tree.zeros_like(state.params), state.model_state
    (gradients, model_state), metrics = scan(add, start, examples)
    return optax.tree.scale(1 / scale, gradients), model_state, jax.tree.map(jnp.sum, metrics)


def apply_update(
    task: Task, state: TrainState, gradients: Any, model_state: Any, rate: jax.Array
) -> TrainState:
    """The optimizer's step, then the moving average's."""
    optimizer = task.optimizer(rate)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.params)
    params = optax.apply_updates(state.params, updates)
    new = state._replace(params=params, model_state=model_state, optimizer_state=optimizer_state)
    if task.ema:  # a short memory at first, or the random start would linger
        decay = jnp.minimum(task.ema, state.step / (state.step + 10))
        ema = jax.tree.map(lambda old, p: old + (1 - decay) * (p - old), state.ema, params)
        new = new._replace(ema=ema)
    if _is_float16(task):  # skip a step whose gradients overflowed
        finite = all_finite(gradients)
        scale = state.loss_scale * jnp.where(finite, LOSS_SCALE_GROWTH, 0.5)
        new = optax.tree.where(finite, new, state)._replace(loss_scale=scale)
    return new._replace(step=state.step + 1)


def first_state(task: Task, variables: dict[str, Any]) -> TrainState:
    params = variables["params"]
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=params,
        model_state={name: value for name, value in variables.items() if name != "params"},
        optimizer_state=task.optimizer(1.0).init(params),
        ema=jax.tree.map(jnp.copy, params) if task.ema else None,
        loss_scale=jnp.float32(FIRST_LOSS_SCALE),
    )


def all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def scan(function: Callable[[Any, Any], Any], carry: Any, items: Any) -> tuple[Any, Any]:
    """`lax.scan`, with no loop around a single item: on CPUs, loops can slow convolutions."""
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.lax.scan(function, carry, items)
    carry, output = function(carry, jax.tree.map(lambda leaf: leaf[0], items))
    return carry, jax.tree.map(lambda leaf: leaf[None], output)


def each(function: Callable[..., Any], *items: Any) -> Any:
    """`function` of each slice of its arguments' first axis, one after another."""
    return scan(lambda _, arguments: (None, function(*arguments)), None, items)[1]


def _is_float16(task: Task) -> bool:
    return jnp.dtype(task.model.dtype) == jnp.float16


def _stop_frozen(params: Any, frozen: frozenset[tuple[str, ...]]) -> Any:
    """No gradient is computed for these, nor for any layer that only they come before."""

    def stop(path: Any, value: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(value) if tuple(p.key for p in path) in frozen else value

    return jax.tree.map_with_path(stop, params)


def _spread(logits: jax.Array) -> jax.Array:
    """How far the answers differ between images or, for a single image, between classes."""
    return jnp.ptp(logits, axis=0 if len(logits) > 1 else 1).sum()
