"""Optimizers, each a short optax chain.

With gradient g, rate r, momentum m, square decay d and epsilon e, a step subtracts:

    sgd        r g
    momentum   r v                       v = m v + g
    nesterov   r (g + m v)               v = m v + g
    adagrad    r g / sqrt(s + e)         s = s + g², from 0.1; e = 1e-7
    rmsprop    r v                       v = m v + g / sqrt(s + e); s = d s + (1 - d) g², from 1
    adam(w)    r v / (sqrt(s) + e)       v and s: bias-corrected running means of g and g²
    muon       r orthogonalize(nesterov) for hidden kernels; nesterov for the head and vectors

Before that, g is clipped and gains `l2` times the weight; `weight_decay` subtracts r times its
share of the weight directly. With `rate_in_momentum`, r scales g before it enters v, as in Lasagne
and TensorFlow; that differs only just after the rate changes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cifar_jax.config.settings import LEARNING_RATES
from cifar_jax.errors import UserError, suggest

# Three Newton-Schulz steps with these coefficients bring singular values near enough to 1.
NEWTON_SCHULZ = (3.4576, -4.7391, 2.0843)
_DECAYED_NAMES = {"kernels": ("kernel",), "kernels_and_scales": ("kernel", "scale")}


def create_optimizer(
    name: str,
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    momentum: float | None = None,
    rate_in_momentum: bool = False,
    square_decay: float | None = None,
    epsilon: float | None = None,
    initial_square: float | None = None,
    l2: float = 0.0,
    weight_decay: float | None = None,
    decayed: str = "kernels",
    clip_norm: float = 0.0,
    muon_momentum: float = 0.9,
    muon_bias_factor: float = 1.0,
    muon_head_factor: float = 1.0,
    muon_renormalize: bool = False,
    head: tuple[str, ...] = ("head",),
) -> optax.GradientTransformation:
    """The keywords are the `optimizer.*` settings; None is the optimizer's usual value.

    `head` is the classifier's path in the parameters, which Muon leaves to Nesterov.
    """
    if name not in LEARNING_RATES:
        raise UserError(f"There is no optimizer {name}. {suggest(name, LEARNING_RATES)}")
    rate = _or(learning_rate, LEARNING_RATES[name])
    momentum = _or(momentum, 0.0 if name == "rmsprop" else 0.9)
    weight_decay = _or(weight_decay, 0.01 if name == "adamw" else 0.0)
    mask = None if decayed == "all" else _by_path(lambda path: path[-1] in _DECAYED_NAMES[decayed])

    direction = optax.identity()
    if name == "adagrad":
        direction = optax.scale_by_rss(_or(initial_square, 0.1), _or(epsilon, 1e-7))
    elif name == "rmsprop":
        direction = optax.scale_by_rms(
            _or(square_decay, 0.9), _or(epsilon, 1e-8), _or(initial_square, 1.0)
        )
    elif name in ("adam", "adamw"):
        direction = optax.scale_by_adam(momentum, _or(square_decay, 0.999), _or(epsilon, 1e-8))
    elif name == "muon":
        direction = _muon(muon_momentum, momentum, muon_bias_factor, muon_head_factor, head)

    trace = optax.identity()
    if name in ("momentum", "nesterov", "rmsprop") and momentum:
        trace = optax.trace(momentum, nesterov=name == "nesterov")
    descend = optax.scale_by_learning_rate(rate)

    def shrinkage(step: jax.Array) -> jax.Array:
        return -weight_decay * (rate(step) if callable(rate) else rate)

    return optax.chain(
        optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity(),
        optax.add_decayed_weights(l2, mask) if l2 else optax.identity(),
        direction,
        *((descend, trace) if rate_in_momentum else (trace, descend)),
        optax.add_decayed_weights(shrinkage, mask) if weight_decay else optax.identity(),
        _renormalize(head) if name == "muon" and muon_renormalize else optax.identity(),
    )


def _or(value: Any, usual: float) -> Any:
    return usual if value is None else value


def _by_path(describe: Callable[[tuple[str, ...]], Any]) -> Callable[[Any], Any]:
    """A function from parameters to a like tree that describes each by its path of names."""
    return lambda params: jax.tree.map_with_path(
        lambda path, _: describe(tuple(entry.key for entry in path)), params
    )


def _roles(head: tuple[str, ...]) -> Callable[[Any], Any]:
    return _by_path(
        lambda path: "vector" if path[-1] != "kernel" else "head" if path[:-1] == head else "hidden"
    )


def _muon(
    hidden_momentum: float,
    momentum: float,
    bias_factor: float,
    head_factor: float,
    head: tuple[str, ...],
) -> optax.GradientTransformation:
    def as_matrices(kernels: Any) -> Any:
        return jax.tree.map(
            lambda k: optax.contrib.MuonDimensionNumbers(tuple(range(k.ndim - 1)), k.ndim - 1),
            kernels,
        )

    def nesterov(factor: float) -> optax.GradientTransformation:
        return optax.chain(optax.trace(momentum, nesterov=True), optax.scale(factor))

    muon = optax.contrib.scale_by_muon(
        NEWTON_SCHULZ, ns_steps=3, beta=hidden_momentum, weight_dimension_numbers=as_matrices
    )
    groups = {"hidden": muon, "head": nesterov(head_factor), "vector": nesterov(bias_factor)}
    return optax.partition(groups, _roles(head))  # type: ignore[arg-type]


def _renormalize(head: tuple[str, ...]) -> optax.GradientTransformation:
    """Hold hidden kernels at norm sqrt(outputs), so that the rate is their relative change.

    Only for nets that normalise after every hidden layer, where a kernel's scale has no effect.
    """

    def rescaled(role: str, update: jax.Array, kernel: jax.Array) -> jax.Array:
        if role != "hidden":
            return update
        return update + kernel * (jnp.sqrt(kernel.shape[-1] / jnp.sum(kernel**2)) - 1)

    return optax.stateless(
        lambda updates, params: jax.tree.map(rescaled, _roles(head)(params), updates, params)
    )
