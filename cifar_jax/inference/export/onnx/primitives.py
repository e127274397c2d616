"""The table from JAX's primitives to ONNX's operators.

A rule raises NotImplementedError, with the case in a few words, for a form that it cannot take.
Convolutions and pools keep their channels last here; `layout.py` moves them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import helper

from cifar_jax.inference.export.onnx import indexing, layers
from cifar_jax.inference.export.onnx.graph import (
    Value,
    apply,
    elementwise,
    integers,
    is_free,
    reshape,
    transpose,
)
from cifar_jax.inference.export.onnx.indexing import Shape, cut

Rule = Callable[..., Any]


def storage_type(dtype: Any) -> np.dtype:
    """The type that stands for `dtype` in the file, where every float is a float32."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise NotImplementedError("on complex numbers")
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)


def cast(x: Value, dtype: Any) -> Value:
    dtype = storage_type(dtype)
    to = helper.np_dtype_to_tensor_dtype(dtype)
    return x if x.dtype == dtype else apply("Cast", x, dtype=dtype, to=to)


def _same(op: str, dtype: Any = None) -> Rule:
    return lambda *inputs, **_: elementwise(op, *inputs, dtype=dtype)


def _logical(op: str) -> Rule:
    return lambda *xs, **_: elementwise(op if xs[0].dtype == bool else f"Bitwise{op}", *xs)


def _select(which: Value, *cases: Value) -> Value:
    if cases[0].dtype == bool:  # ONNX Runtime's Where takes no booleans.
        return cast(_select(which, *(cast(case, np.int32) for case in cases)), bool)
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = which if which.dtype == bool else elementwise("Equal", which, number, dtype=bool)
        result = elementwise("Where", chosen, case, result)
    return result


def _integer_power(x: Value, *, y: int) -> Value:
    if y < 0:
        return elementwise("Reciprocal", _integer_power(x, y=-y))
    if y == 0:
        return np.ones((), x.dtype)
    return x if y == 1 else elementwise("Mul", _integer_power(x, y=y - 1), x)


def _round(x: Value, *, rounding_method: Any) -> Value:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return elementwise("Round", x)
    magnitude = elementwise("Floor", elementwise("Add", elementwise("Abs", x), 0.5))
    return elementwise("Mul", elementwise("Sign", x), magnitude)


def _reduce(op: str, shape: Shape, x: Value, *, axes: Shape, **_: Any) -> Value:
    if not axes:
        return x
    if any(is_free(x.shape[axis]) for axis in axes):
        raise NotImplementedError("along the batch")
    if x.dtype == bool:
        return cast(_reduce(op, shape, cast(x, np.int32), axes=axes), bool)
    if op == "ReduceSum" and x.dtype == np.float32:  # Most are means, whose factor then cancels.
        count = math.prod(x.shape[axis] for axis in axes)
        return elementwise("Mul", _reduce("ReduceMean", shape, x, axes=axes), count)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reshape(apply(op, x, integers(sorted(axes)), shape=kept), shape)


def _index_of(op: str, shape: Shape, x: Value, *, axes: Shape, index_dtype: Any) -> Value:
    return cast(apply(op, x, shape=shape, dtype=np.int64, axis=axes[0], keepdims=0), index_dtype)


def _sort(shape: Shape, x: Value, *others: Value, dimension: int, **_: Any) -> Value:
    if others or is_free(shape[dimension]):
        raise NotImplementedError("of several arrays" if others else "along the batch")
    return apply("TopK", x, integers([shape[dimension]]), axis=dimension, largest=0)


def _reshape(shape: Shape, x: Value, *, dimensions: Shape | None, **_: Any) -> Value:
    return reshape(x if dimensions is None else transpose(x, dimensions), shape)


def _unchanged(shape: Shape, *inputs: Value, **_: Any) -> list[Value]:
    return list(inputs)


_RENAMED = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "abs", "sign")},
    **{name: name.title() for name in ("max", "min", "floor", "ceil", "sqrt", "exp", "log", "erf")},
    **{name: name.title() for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: name.title() for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "add_any": "Add",
    "logistic": "Sigmoid",
}
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}

# Called as rule(*inputs, **parameters). The inputs broadcast against each other.
ELEMENTWISE: dict[str, Rule] = {
    **{name: _same(op) for name, op in _RENAMED.items()},
    **{name: _same(op, bool) for name, op in _COMPARISONS.items()},
    **{name: _logical(name.title()) for name in ("and", "or", "xor", "not")},
    "ne": lambda x, y, **_: elementwise("Not", elementwise("Equal", x, y, dtype=bool)),
    "is_finite": lambda x, **_: elementwise("Less", elementwise("Abs", x), np.inf, dtype=bool),
    "rsqrt": lambda x, **_: elementwise("Reciprocal", elementwise("Sqrt", x)),
    "exp2": lambda x, **_: elementwise("Pow", 2, x),
    "expm1": lambda x, **_: elementwise("Sub", elementwise("Exp", x), 1),
    "log1p": lambda x, **_: elementwise("Log", elementwise("Add", x, 1)),
    "erfc": lambda x, **_: elementwise("Sub", 1, elementwise("Erf", x)),
    "rem": lambda x, y, **_: elementwise("Mod", x, y, fmod=1),
    "pow": lambda x, y, **_: elementwise("Pow", x, y, dtype=x.dtype),
    "square": lambda x, **_: elementwise("Mul", x, x),
    "integer_pow": _integer_power,
    "round": _round,
    "clamp": lambda low, x, high: elementwise("Min", elementwise("Max", x, low), high),
    "select_n": _select,
    "convert_element_type": lambda x, new_dtype, **_: cast(x, new_dtype),
}

# Called as rule(shape of the result, *inputs, **parameters).
OTHERS: dict[str, Rule] = {
    "conv_general_dilated": layers.convolution,
    "dot_general": layers.product,
    "reduce_window_max": layers.max_pool,
    "reduce_window_min": layers.min_pool,
    "reduce_window_sum": layers.sum_pool,
    "reduce_sum": partial(_reduce, "ReduceSum"),
    "reduce_prod": partial(_reduce, "ReduceProd"),
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "reduce_or": partial(_reduce, "ReduceMax"),
    "reduce_and": partial(_reduce, "ReduceMin"),
    "argmax": partial(_index_of, "ArgMax"),
    "argmin": partial(_index_of, "ArgMin"),
    "cumsum": lambda _, x, axis, reverse: apply("CumSum", x, integers(axis), reverse=int(reverse)),
    "sort": _sort,
    "reshape": _reshape,
    "squeeze": lambda shape, x, **_: reshape(x, shape),
    "transpose": lambda _, x, permutation: transpose(x, permutation),
    "broadcast_in_dim": indexing.broadcast,
    "iota": indexing.iota,
    "concatenate": lambda _, *parts, dimension: indexing.concatenate(parts, axis=dimension),
    "stack": lambda _, *parts, axis: indexing.stack(parts, axis=axis),
    "unstack": lambda _, x, axis: [indexing.row(x, i, axis=axis) for i in range(x.shape[axis])],
    "tile": lambda shape, x, reps: apply("Tile", x, integers(reps), shape=shape),
    "split": indexing.split,
    "slice": indexing.static_slice,
    "dynamic_slice": indexing.dynamic_slice,
    "rev": lambda _, x, dimensions: cut(x, dict.fromkeys(dimensions, slice(None, None, -1))),
    "pad": indexing.pad,
    "gather": indexing.gather,
    "scatter": indexing.scatter("none"),
    "scatter-add": indexing.scatter("add"),
    "scatter-mul": indexing.scatter("mul"),
    **dict.fromkeys(("copy", "name", "stop_gradient", "optimization_barrier"), _unchanged),
    **dict.fromkeys(("device_put", "sharding_constraint", "reduce_precision"), _unchanged),
    **dict.fromkeys(("debug_callback", "debug_print"), lambda *_, **__: []),
}
