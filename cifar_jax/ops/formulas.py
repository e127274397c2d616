"""Turns a JAX function of single numbers, such as an activation, into vector code."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from cifar_jax.ops.code import Code
from cifar_jax.ops.values import Value

# What these do to a single number of an unchanged type.
_IDENTITIES = ("convert_element_type", "broadcast_in_dim", "reduce_sum", "stop_gradient", "copy")


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An operation on other terms; or an `input` or `constant`, whose `detail` says which."""

    operation: str
    operands: tuple["Term", ...] = ()
    detail: Any = None

    @functools.cached_property
    def leaves(self) -> set[int | None]:
        """The inputs that it depends on, and None if it needs an operation that we lack."""
        if self.operation in OPERATIONS:
            return set().union(*(operand.leaves for operand in self.operands))
        return {"input": {self.detail}, "constant": set()}.get(self.operation, {None})


def trace(function: Callable[..., Sequence[Any]], inputs: int) -> list[Term] | None:
    """The terms of the function's results, or None if it uses an operation that we lack."""
    traced = jax.make_jaxpr(function)(*[np.float32(0)] * inputs)
    if traced.consts:
        return None
    results = _terms(traced.jaxpr, [Term("input", detail=i) for i in range(inputs)])
    return None if any(None in result.leaves for result in results) else results


def _terms(jaxpr: Any, inputs: list[Term]) -> list[Term]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Term:
        if isinstance(atom, Literal):
            return Term(
                "constant" if np.result_type(atom.val).kind == "f" else "?", detail=float(atom.val)
            )
        return known.get(atom, Term("?"))

    for equation in jaxpr.eqns:
        name, params, operands = equation.primitive.name, equation.params, equation.invars
        kinds = {(each.aval.shape, each.aval.dtype.name) for each in equation.outvars}
        if name in ("jit", "custom_jvp_call"):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            inner = getattr(inner, "jaxpr", inner)
            if inner.debug_info.func_name.endswith("exp_neg_sq"):  # New JAX's, in erf's derivative.
                results = [Term("exp_neg_sq", (read(operands[0]),))]
            else:
                results = _terms(inner, list(map(read, operands)))
        elif not kinds <= {((), "float32"), ((), "bool")}:
            continue
        elif name in _IDENTITIES:
            same = operands[0].aval.dtype == equation.outvars[0].aval.dtype
            results = [read(operands[0]) if same else Term("?")]
        else:
            results = [Term(name, tuple(map(read, operands)), params.get("y"))]
        known.update(zip(equation.outvars, results, strict=False))
    return list(map(read, jaxpr.outvars))


def evaluate(code: Code, terms: Sequence[Term], inputs: Mapping[int, Value]) -> list[Value]:
    @functools.cache
    def value(term: Term) -> Value:
        if term.operation == "input":
            return inputs[term.detail]
        if term.operation == "constant":
            return code.constant(term.detail)
        details = () if term.detail is None else (term.detail,)
        return OPERATIONS[term.operation](*map(value, term.operands), *details)

    return list(map(value, terms))


def _where(condition: Value, a: Value, b: Any) -> Value:
    return a.code.select(condition, a, b)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients)  # type: ignore[arg-type,return-value]


def _exp(x: Value) -> Value:
    """2**n times a Taylor series in what remains. Results beyond 1e±38 become 0 or infinite."""
    code, rounder = x.code, 1.5 * 2**23 + 127  # Adding it leaves n + 127 in the lowest bits.
    x = _where(x < -88, code.constant(-88), _where(x > 89, code.constant(89), x))
    shifted = x * (1 / math.log(2)) + rounder
    n, high = shifted - rounder, 0.693359375  # log(2) in two parts, of which n * high is exact
    rest = x - n * high - n * (math.log(2) - high)
    power = shifted.cast("bitcast", code.retype(code.vector, "i32")) << 23
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(6, -1, -1)])
    return series * power.cast("bitcast", code.vector)


def _erf(x: Value) -> Value:
    """Formula 7.1.28 of Abramowitz and Stegun. In float32 it is within 2e-6."""
    weights = (4.30638e-5, 2.765672e-4, 1.520143e-4, 9.2705272e-3, 4.22820123e-2, 7.05230784e-2, 1)
    power = _polynomial(x.code.apply("fabs", x), weights)
    for _ in range(4):
        power *= power
    return x.code.apply("copysign", 1 - x.code.constant(1) / power, x)


def _logistic(x: Value) -> Value:
    return x.code.constant(1) / (1 + _exp(0 - x))


def _power(x: Value, exponent: int) -> Value:
    product = functools.reduce(operator.mul, [x] * abs(exponent), x.code.constant(1))
    return product if exponent >= 0 else x.code.constant(1) / product


# By the names of JAX's primitives. The extremes pass on a NaN from either side.
OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")},
    "add_any": operator.add,
    "div": operator.truediv,
    "eq": Value.equals,
    "ne": Value.differs,
    "neg": lambda x: 0 - x,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: 1 - x * x,
    "exp_neg_sq": lambda x: _exp(0 - x * x),
    "integer_pow": _power,
    "max": lambda a, b: _where((a > b) | a.differs(a), a, b),
    "min": lambda a, b: _where((a < b) | a.differs(a), a, b),
    "select_n": lambda condition, no, yes: _where(condition, yes, no),
    "exp": _exp,
    "logistic": _logistic,
    "tanh": lambda x: 2 * _logistic(2 * x) - 1,
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
}
