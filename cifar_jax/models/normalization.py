"""LayerNorm, and a BatchNorm that can leave padding rows out of its statistics."""

import contextlib
import contextvars
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from cifar_jax.errors import UserError
from cifar_jax.ops import machine
from cifar_jax.ops.backend import wants_plain
from cifar_jax.ops.channelwise import channelwise, with_sums
from cifar_jax.ops.layer_norm import RowNorm

Activation = Callable[[jax.Array], jax.Array]  # of each element by itself, with no parameters


class _Settings(NamedTuple):
    rows: jax.Array | None = None
    momentum: jax.Array | float | None = None
    frozen: bool = False


_settings: contextvars.ContextVar[_Settings | None] = contextvars.ContextVar("batch", default=None)


def is_calibrating() -> bool:
    """Whether the layers being traced only estimate statistics, for which dropout is off."""
    return (_settings.get() or _Settings()).momentum is not None


class BatchNorm(nn.BatchNorm):
    """`nn.BatchNorm`, with the same fields and variables, that obeys `batch_statistics`.

    In the same pass over its input it can add a `shortcut` and then apply an `activation`.
    """

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        shortcut: jax.Array | None = None,
        activation: Activation | None = None,
    ) -> jax.Array:
        return _batch_norm(self, x, use_running_average, mask, shortcut, activation)


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`. In its usual form it has a kernel for prediction on CPUs."""

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        usual = self.reduction_axes == self.feature_axes == -1 and mask is self.axis_name is None
        target = machine.current()
        if not (
            usual and self.use_scale and self.use_bias and self.use_fast_variance and target
        ) or wants_plain(x):
            return super().__call__(x, mask=mask)
        scale = self.param("scale", self.scale_init, x.shape[-1:], self.param_dtype)
        bias = self.param("bias", self.bias_init, x.shape[-1:], self.param_dtype)
        dtype = jnp.dtype(self.dtype or jnp.result_type(x, scale))
        return RowNorm(target, self.epsilon, dtype)(x, scale, bias)[0]


@contextlib.contextmanager
def batch_statistics(
    mask: jax.Array | None = None, momentum: jax.Array | float | None = None, frozen: bool = False
) -> Iterator[None]:
    """Steers every BatchNorm traced inside.

    Our layers read these settings. Flax's own, in a foreign model, are intercepted instead.

    Args:
        mask: bool [N]. Only these rows count, however they are spread over the devices.
        momentum: replaces each layer's own, and turns dropout off: this is for estimating
            the statistics that the layers will meet in evaluation.
        frozen: every layer uses its running statistics and leaves them as they are.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        # A subclass with a `__call__` of its own is met again when it calls `super()`.
        method = getattr(context.orig_method, "func", None)
        if method is inspect.unwrap(nn.BatchNorm.__call__):
            return _batch_norm(context.module, *args, **kwargs)
        if method is inspect.unwrap(nn.Dropout.__call__) and is_calibrating():
            return args[0] if args else kwargs["inputs"]
        return call(*args, **kwargs)

    token = _settings.set(_Settings(mask, momentum, frozen))
    try:
        with nn.intercept_methods(intercept):
            yield
    finally:
        _settings.reset(token)


def _batch_norm(
    layer: nn.BatchNorm,
    x: jax.Array,
    use_running_average: bool | None = None,
    mask: jax.Array | None = None,
    shortcut: jax.Array | None = None,
    activation: Activation | None = None,
) -> jax.Array:
    """The body of `layer.__call__`: declares Flax's variables and normalizes `x`."""
    settings = _settings.get() or _Settings()
    kept = sorted(axis % x.ndim for axis in jax.tree.leaves(layer.axis))
    reduced = tuple(axis for axis in range(x.ndim) if axis not in kept)
    shape = tuple(x.shape[axis] for axis in kept)
    running_mean = layer.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
    running_var = layer.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
    dtype = layer.dtype or jnp.result_type(x, layer.param_dtype)

    running = nn.merge_param("use_running_average", layer.use_running_average, use_running_average)
    if running or settings.frozen:
        mean, var = running_mean.value, running_var.value
    elif layer.is_initializing():
        x, mean, var = _moments(x, reduced, mask)
    else:
        if settings.rows is not None:
            rows = _row_mask(layer, settings.rows, x)
            mask = rows if mask is None else jnp.logical_and(rows, mask)
        x, mean, var = _moments(x, reduced, mask, layer.axis_name, layer.axis_index_groups)
        keep = layer.momentum if settings.momentum is None else settings.momentum
        running_mean.value = keep * running_mean.value + (1 - keep) * mean
        running_var.value = keep * running_var.value + (1 - keep) * var

    gain = lax.rsqrt(var + layer.epsilon)
    if layer.use_scale:
        gain *= layer.param("scale", layer.scale_init, shape, layer.param_dtype)
    shift = -mean * gain
    if layer.use_bias:
        shift += layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    if kept != [x.ndim - 1]:
        gain, shift = jnp.expand_dims(gain, reduced), jnp.expand_dims(shift, reduced)

    # In this form the gradient takes two sums over `x`, and `x - mean` is never stored.
    def normalize(x: jax.Array, gain: jax.Array, shift: jax.Array, *added: jax.Array) -> jax.Array:
        y = sum(added, x * gain + shift)
        return activation(y) if activation else y

    return channelwise(normalize, x, gain, shift, *jax.tree.leaves(shortcut), dtype=dtype)


def _row_mask(layer: nn.BatchNorm, rows: jax.Array, x: jax.Array) -> jax.Array:
    """Shapes bool [N] to broadcast against `x`, where an image may have several rows in turn."""
    if len(x) % len(rows):
        raise UserError(
            f"BatchNorm {'/'.join(layer.path)} got shape {x.shape} from {len(rows)} images. "
            "Keep the batch as the first axis of its input."
        )
    return jnp.repeat(rows, len(x) // len(rows)).reshape(-1, *[1] * (x.ndim - 1))


def _moments(
    x: jax.Array,
    axes: tuple[int, ...],
    mask: jax.Array | None,
    axis_name: str | None = None,
    groups: Any = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x`, and its mean and variance over `axes` and the devices, where `mask` holds."""
    if mask is None and axes == tuple(range(x.ndim - 1)):
        x, total, squares = with_sums(x)
        sums = jnp.stack([jnp.full_like(total, math.prod(x.shape[:-1])), total, squares])
    else:
        sums = _masked_sums(x.astype(jnp.promote_types(x.dtype, jnp.float32)), axes, mask)
    if axis_name is not None:
        # Sums, not means: the devices may hold different numbers of real rows.
        sums = lax.psum(sums, axis_name, axis_index_groups=groups)
    mean, mean_square = sums[1:] / jnp.maximum(sums[0], 1)
    return x, mean, jnp.maximum(mean_square - jnp.square(mean), 0)


def _masked_sums(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    """The count, the sum and the sum of squares, stacked."""
    mask = lax.broadcast_to_rank(jnp.asarray(True if mask is None else mask, bool), x.ndim)
    # The axes along which the mask is constant are summed first, which leaves little to mask.
    whole = tuple(axis for axis in axes if mask.shape[axis] == 1)
    total, squares = (part.sum(whole, keepdims=True) for part in (x, jnp.square(x)))
    count = jnp.ones_like(total) * math.prod(x.shape[axis] for axis in whole)
    return jnp.stack([jnp.where(mask, part, 0).sum(axes) for part in (count, total, squares)])
