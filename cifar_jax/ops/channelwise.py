"""One pass over maps [..., C] and parameters [C], which yields maps and sums [C].

Biases, activations and BatchNorm all have this form, and so do their gradients: transposing turns
a parameter into a sum and a sum into a parameter. So one primitive serves to any order. XLA would
take several passes, and widen a map in memory before it sums it.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.typing import DTypeLike

from cifar_jax.ops import formulas
from cifar_jax.ops.backend import implement, result_type, stored, wants_plain
from cifar_jax.ops.code import Code
from cifar_jax.ops.kernel import TASK_BYTES, Kernel
from cifar_jax.ops.machine import Machine, current
from cifar_jax.ops.values import Pointer, Value

Types = tuple[jax.ShapeDtypeStruct, ...]
TINY = 2**10  # With fewer values for each image, XLA's own code will do, and it compiles sooner.


def channelwise(
    function: Callable[..., jax.Array],
    x: jax.Array,
    *others: jax.Array,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`function(x, *others)` in float32, rounded once to `dtype` or else to the type of `x`.

    The function must treat each element by itself. Each of `others` has the shape of `x` or [C].
    """
    result = jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)
    return _apply(lambda *values: [function(*values)], (x, *others), (result,))[0]


def with_sums(x: jax.Array) -> Sequence[jax.Array]:
    """`x` itself, and each channel's sum of values and of squares.

    Go on with the `x` that comes back: its gradient is then added in the same pass as theirs.
    """
    total = jax.ShapeDtypeStruct(x.shape[-1:], jnp.promote_types(x.dtype, jnp.float32))
    return _apply(
        lambda x: [x, x, x * x], (x,), (jax.ShapeDtypeStruct(x.shape, x.dtype), total, total)
    )


def _apply(function: Callable[..., Any], operands: Sequence[jax.Array], types: Types) -> Any:
    x = operands[0]
    usual = not wants_plain(*operands) and all(a.shape in (x.shape, x.shape[-1:]) for a in operands)
    if usual and math.prod(x.shape[1:]) >= TINY and formulas.trace(function, len(operands)):
        return _primitive.bind(*operands, function=function, types=types, machine=current())
    return _plain(*operands, function=function, types=types)


def _shape(*arrays: Any) -> tuple[int, ...]:
    return max((array.shape for array in arrays), key=len)


def _plain(*operands: Any, function: Any, types: Types, machine: Any = None) -> list[jax.Array]:
    shape = _shape(*operands, *types)
    wide = [a.astype(jnp.promote_types(a.dtype, jnp.float32)) for a in operands]
    if machine:  # Derivatives expect all their values to have one shape.
        wide = [jnp.broadcast_to(a, shape) for a in wide]
    values = [jnp.broadcast_to(value, shape) for value in function(*wide)]
    leading = tuple(range(len(shape) - 1))
    return [
        (value if kind.shape == shape else value.sum(leading)).astype(kind.dtype)
        for value, kind in zip(values, types, strict=True)
    ]


def _on_cpu(*operands: Any, function: Any, types: Types, machine: Machine) -> list[jax.Array]:
    terms, shape = formulas.trace(function, len(operands)), _shape(*operands, *types)
    if terms is None:
        return _plain(*operands, function=function, types=types, machine=machine)
    results, outputs = {}, {}
    for i, (term, kind) in enumerate(zip(terms, types, strict=True)):
        if term.operation == "input" and operands[term.detail].shape == kind.shape == shape:
            results[i] = operands[term.detail]
        else:
            outputs[i] = term, stored(machine, kind.dtype) if kind.shape == shape else None
    if outputs:
        read = [i for i in range(len(operands)) if any(i in t.leaves for t, _ in outputs.values())]
        inputs = tuple((i, operands[i].shape == shape) for i in read)
        kernel = Channelwise(machine, shape, inputs, tuple(outputs.values()))
        values = kernel(*(operands[i].astype(stored(machine, operands[i].dtype)) for i in read))
        for i, value in zip(outputs, values, strict=True):
            results[i] = value if types[i].shape == shape else value.sum(0)
    return [results[i].astype(kind.dtype) for i, kind in enumerate(types)]


@dataclasses.dataclass(frozen=True)
class Channelwise(Kernel):
    """Sums come as [tasks, C]. The tasks depend on the shape alone, and so does their order."""

    shape: tuple[int, ...]
    inputs: tuple[tuple[int, bool], ...]  # each operand's number in the terms, and if it is a map
    outputs: tuple[tuple[formulas.Term, np.dtype | None], ...]  # a map's type; None for a sum

    def items(self) -> tuple[int, int]:
        rows = math.prod(self.shape[:-1])
        return rows, max(math.ceil(TASK_BYTES / 2 / self.shape[-1]), math.ceil(rows / 64))

    def results(self) -> list[jax.ShapeDtypeStruct]:
        sums = jax.ShapeDtypeStruct((self.tasks(), self.shape[-1]), np.float32)
        return [
            sums if kind is None else jax.ShapeDtypeStruct(self.shape, kind)
            for _, kind in self.outputs
        ]

    def write(self, code: Code, task: Value, *buffers: Pointer) -> None:
        channels = self.shape[-1]
        sources = {
            i: (buffer, is_map) for (i, is_map), buffer in zip(self.inputs, buffers, strict=False)
        }
        targets = buffers[len(sources) :]
        sums = {
            i: code.scratch(channels + code.lanes, np.float32)
            for i, (_, kind) in enumerate(self.outputs)
            if kind is None
        }
        for j, _ in code.vectors(channels):
            for total in sums.values():
                (total + j).store(code.constant(0))

        for row in code.range(*self.span(code, task)):
            start = row * channels
            for j, left in code.vectors(channels):
                loaded = {
                    i: (buffer + (start + j if is_map else j)).load(left)
                    for i, (buffer, is_map) in sources.items()
                }
                values = formulas.evaluate(code, [term for term, _ in self.outputs], loaded)
                for i, value in enumerate(values):
                    if i in sums:
                        (sums[i] + j).store((sums[i] + j).load() + value)
                    else:
                        (targets[i] + (start + j)).store(value, left)

        for j, left in code.vectors(channels):
            for i, total in sums.items():
                (targets[i] + task * channels + j).store((total + j).load(), left)


def _varying(function: Any, fixed: Sequence[Any], places: list[int]) -> Callable[..., Any]:
    """`function` of the operands at `places` alone."""

    def partial(*values: Any) -> Any:
        changed = dict(zip(places, values, strict=True))
        return list(function(*(changed.get(i, value) for i, value in enumerate(fixed))))

    return partial


def _jvp(primals: Any, tangents: Any, *, function: Any, **params: Any) -> Any:
    places, count = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero], len(primals)

    def derivative(*values: Any) -> Any:
        points = tuple(values[i] for i in places)
        return jax.jvp(_varying(function, values[:count], places), points, values[count:])[1]

    return (
        _primitive.bind(*primals, function=function, **params),
        _primitive.bind(*primals, *(tangents[i] for i in places), function=derivative, **params),
    )


def _transpose(cotangents: Any, *operands: Any, function: Any, types: Types, machine: Any) -> Any:
    places = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = [operand for i, operand in enumerate(operands) if i not in places]

    def transposed(*values: Any) -> Any:
        remaining, zero = iter(values), jnp.zeros_like(values[0])
        fixed = [zero if i in places else next(remaining) for i in range(len(operands))]
        linear = _varying(function, fixed, places)
        return jax.vjp(linear, *[zero] * len(places))[1](list(remaining))

    wanted = tuple(
        jax.ShapeDtypeStruct(operands[i].aval.shape, operands[i].aval.dtype) for i in places
    )
    given = *known, *map(ad.instantiate_zeros, cotangents)
    gradients = iter(_primitive.bind(*given, function=transposed, types=wanted, machine=machine))
    return [next(gradients) if i in places else None for i in range(len(operands))]


def _batch(operands: Any, axes: Any, **params: Any) -> Any:
    results = jax.vmap(lambda *values: _plain(*values, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


_primitive = Primitive("channelwise")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda x, *_, types, **__: [result_type(x, kind) for kind in types])
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
implement(_primitive, _on_cpu, _plain)
