"""A JAX primitive for bilinear functions, such as convolution, with CPU code of their own.

`jax.custom_vjp` could supply fast gradients, but would rule out `jax.jvp`. A function that is
linear in each argument needs no such sacrifice. Call its arguments and result `x`, `w` and `y`:
it and its two gradients each compute one of the three from the other two, and every derivative
of those, to any order, is again one of the three.
"""

import dataclasses
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.typing import DTypeLike

from cifar_jax.ops.backend import implement, result_type, wants_plain
from cifar_jax.ops.machine import Machine, current

X, W, Y = range(3)


@dataclasses.dataclass(frozen=True)
class Bilinear:
    """Subclasses are frozen dataclasses, and give `plain` and its three forms for CPUs.

    `x` and `y` have the type to compute in. `w` may be wider, and its gradient is then too.
    The forms for CPUs may return any float type, and are never differentiated themselves.
    """

    machine: Machine = dataclasses.field(default_factory=current, kw_only=True)  # type: ignore[assignment]

    def plain(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """The definition, in XLA's own operations. Accelerators run it and its transposes."""
        raise NotImplementedError

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return self.forward_prepared(x, self.prepare(w, x.dtype))

    def input_gradient(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        raise NotImplementedError

    def weight_gradient(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        raise NotImplementedError

    def prepare(self, w: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The part of `forward` that does not depend on `x`, whose type is `dtype`."""
        raise NotImplementedError

    def forward_prepared(self, x: jax.Array, prepared: jax.Array) -> jax.Array:
        raise NotImplementedError

    def __call__(self, x: jax.Array, w: jax.Array) -> jax.Array:
        if wants_plain(x, w):
            return self.plain(x, w)
        y = jax.eval_shape(self.plain, x, w)
        types = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in (x, w, y))
        return _primitive.bind(x, w, function=self, types=types, result=Y)


@dataclasses.dataclass(frozen=True)
class _Mapped(Bilinear):
    """A bilinear function applied along a new first axis."""

    inner: Bilinear

    def plain(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.vmap(self.inner.plain)(x, w)

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.vmap(self.inner.forward)(x, w)

    def input_gradient(self, w: jax.Array, dy: jax.Array) -> jax.Array:
        return jax.vmap(self.inner.input_gradient)(w, dy)

    def weight_gradient(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        return jax.vmap(self.inner.weight_gradient)(x, dy)


# The primitive's operands are the two of X, W and Y that are not its `result`, in that order.


def _on_cpu(a: Any, b: Any, *, function: Bilinear, types: Any, result: int) -> jax.Array:
    forms = (function.input_gradient, function.weight_gradient, function.forward)
    return forms[result](a, b).astype(types[result].dtype)


def _elsewhere(a: Any, b: Any, *, function: Bilinear, types: Any, result: int) -> jax.Array:
    if result == Y:
        return function.plain(a, b)
    linear = (lambda x: function.plain(x, a)) if result == X else (lambda w: function.plain(a, w))
    return jax.linear_transpose(linear, types[result])(b)[0]


def _transpose(cotangent: Any, a: Any, b: Any, *, result: int, **params: Any) -> list[Any]:
    values = [a, b]
    values.insert(result, ad.instantiate_zeros(cotangent))
    wanted = next(i for i, value in enumerate(values) if ad.is_undefined_primal(value))
    del values[wanted]
    gradient = _primitive.bind(*values, result=wanted, **params)
    return [gradient, None] if ad.is_undefined_primal(a) else [None, gradient]


def _batch(operands: Any, axes: Any, *, function: Bilinear, types: Any, result: int) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    a, b = (batching.bdim_at_front(operand, axis, size) for operand, axis in pairs)
    types = tuple(jax.ShapeDtypeStruct((size, *each.shape), each.dtype) for each in types)
    return _primitive.bind(a, b, function=_Mapped(function), types=types, result=result), 0


_primitive = Primitive("bilinear")
_primitive.def_abstract_eval(lambda a, b, *, function, types, result: result_type(a, types[result]))
ad.defjvp(
    _primitive,
    lambda da, a, b, **params: _primitive.bind(da, b, **params),
    lambda db, a, b, **params: _primitive.bind(a, db, **params),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
implement(_primitive, _on_cpu, _elsewhere)
