"""The switch between the layers' fast forms and plain XLA."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from cifar_jax.ops import machine

# Part of jit's cache key, so a function traced in one mode is never reused in the other.
_plain = jax.make_user_context(False)


def plain_xla() -> AbstractContextManager[Any]:
    """Makes the layers traced inside use only XLA's own operations, on every platform."""
    return _plain(True)


def wants_plain(x: jax.Array, *parameters: jax.Array) -> bool:
    """Whether a layer must take its plain form for this input and these parameters.

    The fast forms need known, non-empty shapes and a usual float type. They know nothing of
    types that carry a sharding, which explicit meshes and a checked `shard_map` bring.
    """
    if (
        _plain.value
        or not machine.current()
        or x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16)
    ):
        return True
    return any(
        any(jax.export.is_symbolic_dim(size) or size == 0 for size in kind.shape)
        or kind.sharding.mesh.explicit_axes
        or kind.manual_axis_type.varying
        for kind in map(jax.typeof, (x, *parameters))
    )


def unfused(function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """`function(*arguments)`, which a CPU computes in a pass of its own.

    XLA merges a chain of passes into one, even where that repeats the first for every use of its
    result. A call that is not inlined stops that; `lax.optimization_barrier` does not.
    """
    if jax.default_backend() != "cpu":
        return function(*arguments)
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def stored(target: machine.Machine, dtype: DTypeLike) -> np.dtype:
    """The type in which kernels take arrays of `dtype`. Few CPUs are fast in any but float32."""
    return jnp.dtype(dtype if dtype == jnp.bfloat16 and target.has_bfloat16 else jnp.float32)


def implement(primitive: Primitive, on_cpu: Callable[..., Any], plain: Callable[..., Any]) -> None:
    """Gives a primitive its two forms. An exported program cannot take kernels with it."""
    fast, usual = (mlir.lower_fun(form, primitive.multiple_results) for form in (on_cpu, plain))

    def lower_for_cpu(context: Any, *operands: Any, **params: Any) -> Any:
        exporting = context.module_context.lowering_parameters.for_export
        return (usual if exporting else fast)(context, *operands, **params)

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: Any, *operands: Any) -> Any:
        return primitive.bind(*operands, **dict(params))

    def eagerly(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *operands)

    primitive.def_impl(eagerly)
    mlir.register_lowering(primitive, usual)
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")


def result_type(operand: Any, kind: Any) -> Any:
    sharding = operand.sharding.update(spec=jax.P())
    return jax.core.ShapedArray(kind.shape, kind.dtype, sharding=sharding)


class Forms:
    """A function to a list of arrays, with a form for CPUs. Subclasses are frozen dataclasses.

    Its derivatives are those of the plain form: right, but with no kernels.
    """

    def plain(self, *operands: Any, **keywords: Any) -> Sequence[jax.Array]:
        raise NotImplementedError

    def on_cpu(self, *operands: Any, **keywords: Any) -> Sequence[jax.Array]:
        raise NotImplementedError

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return _forms.bind(*operands, forms=self)


@dataclasses.dataclass(frozen=True)
class _Mapped(Forms):
    inner: Forms
    axes: tuple[int | None, ...]

    def plain(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return jax.vmap(self.inner.plain, self.axes)(*operands)

    def on_cpu(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return jax.vmap(self.inner.on_cpu, self.axes)(*operands)


def _types(*operands: Any, forms: Forms) -> list[Any]:
    shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
    return [result_type(operands[0], kind) for kind in jax.eval_shape(forms.plain, *shapes)]


def _jvp(primals: Any, tangents: Any, *, forms: Forms) -> Any:
    return jax.jvp(forms.plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(operands: Any, axes: Any, *, forms: Forms) -> Any:
    results = _Mapped(forms, tuple(axes))(*operands)
    return results, [0] * len(results)


_forms = Primitive("forms")
_forms.multiple_results = True
_forms.def_abstract_eval(_types)
ad.primitive_jvps[_forms] = _jvp
batching.primitive_batchers[_forms] = _batch
implement(_forms, lambda *a, forms: forms.on_cpu(*a), lambda *a, forms: forms.plain(*a))
