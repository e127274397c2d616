"""Traces a JAX function, and turns its jaxpr into a graph, one primitive at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters.partial_eval import dce_jaxpr

from cifar_jax.errors import UserError
from cifar_jax.inference.export.onnx import indexing
from cifar_jax.inference.export.onnx.graph import BATCH, Node, Value, expand, is_free
from cifar_jax.inference.export.onnx.primitives import ELEMENTWISE, OTHERS, storage_type
from cifar_jax.models.layers import plain_xla

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def trace(function: Callable[[jax.Array], Any], shape: Sequence[int], dtype: Any) -> Node:
    """The graph of a function from one batch [N, *shape] to one array, for any N.

    What does not depend on the batch is computed now, and enters the graph as a constant.
    """
    source = Node("Input", [], (BATCH, *shape), np.dtype(dtype))
    with plain_xla():
        jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(source.shape, dtype))
    needed, _ = dce_jaxpr(jaxpr.jaxpr, [True], instantiate=True)
    (output,) = _call(needed, [source], jaxpr.consts)
    assert isinstance(output, Node)  # It has the batch's size, which no constant has.
    return output


def _call(jaxpr: Any, arguments: Sequence[Value], constants: Sequence[Any] = ()) -> list[Value]:
    constants = constants or getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    given = [*map(_constant, constants), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Value:
        dtype = getattr(atom.aval, "dtype", None)
        if isinstance(atom, core.Literal):
            return _constant(np.asarray(atom.val, dtype))
        return values[atom]

    for equation in jaxpr.eqns:
        try:
            results = _translate(equation, [read(atom) for atom in equation.invars])
        except NotImplementedError as error:
            raise UserError(
                f"ONNX export cannot translate the operation {equation.primitive.name}"
                f"{f' {error}' if error.args else ''}, at "
                f"{source_info_util.summarize(equation.source_info)}. "
                "Write that part of the model another way, or use --format=stablehlo."
            ) from None
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _translate(equation: Any, inputs: list[Any]) -> Sequence[Value]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return _call(params[CALLS[name]], inputs)
    if name == "cond":
        if isinstance(inputs[0], Node):
            raise NotImplementedError("on a condition that depends on the images")
        # Of the forms that `lax.platform_dependent` offers, the last is the default one.
        branch = -1 if params.get("branches_platforms") else int(inputs[0])
        return _call(params["branches"][branch], inputs[1:])
    if name == "scan":
        return _unroll(equation, inputs)

    outputs = [variable.aval for variable in equation.outvars]
    if name in ELEMENTWISE:  # ONNX broadcasts by itself, so nothing need be repeated first.
        inputs = [x.inputs[0] if isinstance(x, Node) and x.op == "Expand" else x for x in inputs]
        if any(isinstance(x, Node) for x in inputs):
            result = ELEMENTWISE[name](*inputs, **params)
        else:
            (result,) = _compute(equation, np.broadcast_arrays(*inputs))
        return [expand(result, outputs[0].shape)]
    batched = any(is_free(size) for output in outputs for size in output.shape)
    if not batched and not any(isinstance(x, Node) for x in inputs):
        return _compute(equation, inputs)
    if name not in OTHERS:
        raise NotImplementedError
    results = OTHERS[name](outputs[0].shape if outputs else (), *inputs, **params)
    return results if isinstance(results, list) else [results]


def _compute(equation: Any, inputs: Sequence[Any]) -> list[Value]:
    primitive = equation.primitive
    typed = [
        x.astype(atom.aval.dtype, copy=False) if isinstance(x, np.ndarray) else x
        for x, atom in zip(inputs, equation.invars, strict=True)
    ]
    results = primitive.bind(*typed, **equation.params)
    return list(map(_constant, results if primitive.multiple_results else [results]))


def _constant(array: Any) -> Any:
    if jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
        return array  # Flax carries keys through a scan, though prediction draws nothing.
    array = np.asarray(array)
    return array.astype(storage_type(array.dtype), copy=False)


def _unroll(equation: Any, inputs: list[Value]) -> list[Value]:
    """A scan as one copy of its body for each step."""
    params = equation.params
    if is_free(params["length"]):
        raise NotImplementedError("along the batch")
    if "ft_in" in params:  # as JAX 0.12 has it
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    constants, carry = inputs[:fixed], inputs[fixed : fixed + carried]
    steps = {}
    for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
        rows = [indexing.row(x, step, axis=0) for x in inputs[fixed + carried :]]
        results = _call(params["jaxpr"], [*constants, *carry, *rows])
        carry, steps[step] = results[:carried], results[carried:]
    columns = zip(*(steps[step] for step in sorted(steps)), strict=True)
    return [*carry, *(indexing.stack(column, axis=0) for column in columns)]
