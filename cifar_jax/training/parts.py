"""The parts of training that users may replace: loss, optimizer, augmentation and callbacks.

Each comes as an object from Python or as `package.module:function` in the settings. It is tried
on made-up inputs before training, which finds mistakes early and gives its probe.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from cifar_jax import plugins
from cifar_jax.config import assign
from cifar_jax.errors import UserError
from cifar_jax.runs.history import Epoch
from cifar_jax.runs.probes import Probe, fixed_normal, of_outputs
from cifar_jax.training.losses import LOSSES, Loss
from cifar_jax.transforms.augment import Custom

Callback = Callable[[Epoch], Any]
EXAMPLES = 7  # unlike the usual numbers of classes and channels, so a wrong axis shows

_CONTRACTS = {
    "loss.name": "It must be loss(logits, targets), both [N, C], and give a value for each "
    "example, [N].",
    "optimizer.name": "It must be a function of the learning rate that gives an optax "
    "transformation, such as optax.lion or lambda rate: optax.lion(rate, b1=0.95).",
    "augment.custom": "It must be augment(key, images), written in jax.numpy, and give floats of "
    "the images' shape [N, H, W, 3].",
    "log.callbacks": "A callback takes one argument, the epoch's record.",
}


class Parts(NamedTuple):
    loss: Loss
    optimizer: str | Callable[..., optax.GradientTransformation]  # a shipped one's name, or not
    augment: Custom | str  # "" for none
    callbacks: tuple[Callback, ...]


def name_given(config: ConfigDict, **given: Any) -> dict[str, Any]:
    """Write the names of objects into the config, and return the objects under their keys."""
    keys = {"loss": "loss.name", "optimizer": "optimizer.name", "augment": "augment.custom"}
    objects = {keys[name]: part for name, part in given.items() if part is not None}
    for key, part in objects.items():
        if not callable(part) and not isinstance(part, str):
            raise UserError(f"{key} was given a {type(part).__name__}. {_CONTRACTS[key]}")
        assign(config, key, part if isinstance(part, str) else plugins.name_of(part))
    return {key: part for key, part in objects.items() if callable(part)}


def find_parts(
    config: ConfigDict, given: dict[str, Any] | None = None, callbacks: Sequence[Callback] = ()
) -> Parts:
    """What the config names, but for the objects `given` under its keys."""

    def find(key: str) -> Any:
        if not plugins.is_reference(config[key]):
            return config[key]
        # JAX knows a function by its identity. As a new object it is traced again, and so sees
        # what has changed since an earlier run in this process, such as a global in a sweep.
        return functools.partial((given or {}).get(key) or plugins.find(key, config[key]))

    if not isinstance(callbacks, Sequence):
        raise UserError("callbacks must be a list. Write callbacks=[function].")
    named = [plugins.find("log.callbacks", reference) for reference in config.log.callbacks]
    for callback in (*named, *callbacks):
        # Some built-in functions, such as print, tell no signature.
        with _blamed("log.callbacks", callback), contextlib.suppress(ValueError):
            inspect.signature(callback).bind({})
    loss = find("loss.name")
    loss = LOSSES[loss] if isinstance(loss, str) else loss
    return Parts(loss, find("optimizer.name"), find("augment.custom"), (*named, *callbacks))


def probe_parts(
    config: ConfigDict, parts: Parts, classes: int, size: int, shapes: Any
) -> dict[str, Probe]:
    """Try each of the user's own parts, and give what it computed. `shapes` are the params'."""
    trials = {
        "loss.name": lambda: _try_loss(parts.loss, classes),
        "optimizer.name": lambda: _try_optimizer(parts.optimizer, shapes),
        "augment.custom": lambda: _try_augment(parts.augment, size),
    }
    probes = {}
    for key in filter(lambda key: plugins.is_reference(config[key]), trials):
        with _blamed(key, config[key]), jax.default_matmul_precision("highest"):
            probes[key] = of_outputs(trials[key]())
    return probes


def _try_loss(loss: Loss, classes: int) -> Any:
    count = EXAMPLES + (classes == EXAMPLES)
    logits = fixed_normal("logits", (count, classes))
    targets = np.eye(count, classes, dtype=np.float32) * 0.9 + 0.1 / classes
    targets /= targets.sum(-1, keepdims=True)
    return _require_like(jax.jit(loss)(logits, targets), logits[:, 0])


def _try_optimizer(build: Any, shapes: Any) -> Any:
    """Three steps on a small likeness of the parameters. The rate is traced, as in training."""

    @jax.jit
    def descend(params: Any, rate: jax.Array) -> Any:
        optimizer = build(rate)

        def step(number: int, carry: Any) -> Any:
            moved, state = carry
            gradients = jax.tree.map(lambda x: jax.numpy.sin(x + number), moved)
            updates, state = optimizer.update(gradients, state, moved)
            jax.tree.map(_require_like, updates, params)
            return optax.apply_updates(moved, updates), state

        moved, _ = jax.lax.fori_loop(0, 3, step, (params, optimizer.init(params)))
        return optax.tree.sub(moved, params)

    small = jax.tree.map(
        lambda x: fixed_normal("params", tuple(min(n, 4) for n in x.shape)), shapes
    )
    return descend(small, 0.1)


def _try_augment(augment: Any, size: int) -> Any:
    images = np.abs(np.tanh(fixed_normal("images", (EXAMPLES, size, size, 3))))
    return _require_like(jax.jit(augment)(jax.random.key(0), images), images)


def _require_like(result: Any, wanted: Any) -> Any:
    if not isinstance(result, jax.Array):
        raise TypeError(f"it gave a {type(result).__name__}, not an array")
    if result.shape != wanted.shape or not jax.numpy.issubdtype(result.dtype, np.floating):
        raise TypeError(f"it gave {result.dtype} {result.shape}, not floats {wanted.shape}")
    return result


@contextlib.contextmanager
def _blamed(key: str, part: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        name = getattr(part, "__name__", part)
        raise UserError(f"{key}={name} failed its trial: {reason}. {_CONTRACTS[key]}") from error
