"""The primitives that move numbers about: slices, joins, pads, gathers and scatters.

Those in the table of primitives take the result's shape, then the primitive's own arguments.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from cifar_jax.inference.export.onnx.graph import (
    Node,
    Value,
    apply,
    elementwise,
    expand,
    integers,
    is_free,
    reshape,
    transpose,
)

Shape = Sequence[int]


def cut(x: Value, slices: dict[int, slice]) -> Value:
    """`x` sliced along the axes that are the keys."""
    if not isinstance(x, Node):
        return x[tuple(slices.get(axis, slice(None)) for axis in range(x.ndim))]
    kept = {axis: range(x.shape[axis])[part] for axis, part in slices.items()}
    kept = {axis: part for axis, part in kept.items() if part != range(x.shape[axis])}
    if any(is_free(x.shape[axis]) for axis in kept):
        raise NotImplementedError("along the batch")
    if not kept:
        return x
    # A backward slice through the first element ends before it, and -1 would mean the last.
    starts, steps = [part.start for part in kept.values()], [part.step for part in kept.values()]
    ends = [part.stop if part.stop >= 0 else -(2**62) for part in kept.values()]
    shape = [len(kept[axis]) if axis in kept else size for axis, size in enumerate(x.shape)]
    return apply("Slice", x, *map(integers, (starts, ends, list(kept), steps)), shape=shape)


def row(x: Value, index: int, *, axis: int) -> Value:
    if not isinstance(x, Node | np.ndarray):
        return x[index]  # random keys
    return reshape(cut(x, {axis: slice(index, index + 1)}), x.shape[:axis] + x.shape[axis + 1 :])


def concatenate(parts: Sequence[Any], *, axis: int) -> Value:
    if not any(isinstance(part, Node) for part in parts):
        return np.concatenate(parts, axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return apply("Concat", *parts, shape=shape, axis=axis) if len(parts) > 1 else parts[0]


def stack(parts: Sequence[Value], *, axis: int) -> Value:
    return concatenate(
        [reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis=axis
    )


def static_slice(
    shape: Shape, x: Value, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Value:
    return cut(
        x, dict(enumerate(map(slice, start_indices, limit_indices, strides or [1] * x.ndim)))
    )


def dynamic_slice(shape: Shape, x: Value, *starts: Value, **_: Any) -> Value:
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        if isinstance(start, Node):
            raise NotImplementedError("at a place that depends on the images")
        first = int(np.clip(start, 0, x.shape[axis] - size))
        x = cut(x, {axis: slice(first, first + size)})
    return x


def split(shape: Shape, x: Value, *, sizes: Shape, axis: int) -> list[Value]:
    ends = np.cumsum(sizes)
    return [cut(x, {axis: slice(end - size, end)}) for size, end in zip(sizes, ends, strict=True)]


def broadcast(shape: Shape, x: Value, /, *, broadcast_dimensions: Shape, **_: Any) -> Value:
    if isinstance(x, Node) and x.op == "Expand":
        x = x.inputs[0]
    sizes = dict(zip(broadcast_dimensions[::-1], x.shape[::-1], strict=False))
    return expand(reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def iota(result: Shape, /, *, dimension: int, dtype: Any, **_: Any) -> Value:
    if is_free(result[dimension]):
        raise NotImplementedError("along the batch")
    counted = np.arange(result[dimension], dtype=dtype)
    return broadcast(result, counted, broadcast_dimensions=[dimension])


def pad(shape: Shape, x: Value, value: Value, *, padding_config: Sequence[Shape]) -> Value:
    low, high, interior = integers(padding_config).T
    x = dilate(x, interior + 1, value)
    if not (low.any() or high.any()):
        return x
    return apply("Pad", x, np.concatenate([low, high]), value, shape=shape)


def dilate(x: Value, factors: Any, value: Value) -> Value:
    """Spreads the elements `factors` apart along each axis, with `value` in between."""
    for axis in np.flatnonzero(integers(factors) > 1).tolist():
        filler = expand(value, x.shape)
        spread = stack([x, *[filler] * (factors[axis] - 1)], axis=axis + 1)
        spread = reshape(
            spread, (*x.shape[:axis], x.shape[axis] * factors[axis], *x.shape[axis + 1 :])
        )
        x = cut(spread, {axis: slice(1 - factors[axis])})
    return x


def gather(
    shape: Shape, x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Shape, **_: Any
) -> Value:
    """Looks up single places along some axes. Places outside the array are moved to its edge."""
    numbers = dimension_numbers
    indexed, batch = list(numbers.start_index_map), list(numbers.operand_batching_dims)
    whole = [axis for axis in range(x.ndim) if axis not in indexed + batch]
    if isinstance(indices, np.ndarray) and indices.ndim == 1:  # one window at a known place
        starts = [np.zeros((), int)] * x.ndim
        for axis, start in zip(indexed, indices, strict=True):
            starts[axis] = start
        return reshape(dynamic_slice(slice_sizes, x, *starts), shape)
    if any(slice_sizes[axis] != 1 for axis in indexed):
        raise NotImplementedError("of windows")
    x = transpose(
        cut(x, {axis: slice(slice_sizes[axis]) for axis in whole}), batch + indexed + whole
    )

    leading = list(numbers.start_indices_batching_dims)
    lookups = leading + [axis for axis in range(indices.ndim - 1) if axis not in leading]
    indices = transpose(indices, [*lookups, indices.ndim - 1])
    indices = _places(indices, x.shape[len(batch) :][: len(indexed)])
    sizes = (*indices.shape[:-1], *x.shape[len(batch) + len(indexed) :])
    found = apply("GatherND", x, indices, shape=sizes, batch_dims=len(batch))

    # Where each axis of `found` belongs in the result. Axes of size 1 are left to the reshape.
    windows = [a for a in range(x.ndim) if a not in (*numbers.collapsed_slice_dims, *batch)]
    others = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    places = [others[axis] for axis in lookups]
    places += [numbers.offset_dims[windows.index(axis)] if axis in windows else 0 for axis in whole]
    return reshape(transpose(found, np.argsort(places)), shape)


def scatter(reduction: str) -> Any:
    """The rule for `x.at[indices].set`, `.add` and their kin."""

    def rule(
        shape: Shape, x: Value, indices: Value, updates: Value, *, dimension_numbers: Any, **_: Any
    ) -> Value:
        numbers = dimension_numbers
        indexed, batch = list(numbers.scatter_dims_to_operand_dims), numbers.operand_batching_dims
        whole = [axis for axis in range(x.ndim) if axis not in indexed]
        windows = list(numbers.update_window_dims)
        if batch == numbers.scatter_indices_batching_dims == (0,) and x.ndim == 2 and not windows:
            # Into each image's own row, as a histogram does.
            flat = (shape[0], math.prod(updates.shape[1:]))
            rows = reshape(_places(indices, shape[1:]), flat), reshape(updates, flat)
            return apply("ScatterElements", x, *rows, axis=1, reduction=reduction)
        if batch or [updates.shape[axis] for axis in windows] != [shape[axis] for axis in whole]:
            raise NotImplementedError("of windows")
        lookups = [axis for axis in range(updates.ndim) if axis not in windows]
        indices = _places(indices, [shape[axis] for axis in indexed])
        inputs = transpose(x, indexed + whole), indices, transpose(updates, lookups + windows)
        result = apply("ScatterND", *inputs, reduction=reduction)
        return transpose(result, np.argsort(indexed + whole))

    return rule


def _places(indices: Value, sizes: Shape) -> Value:
    """Indices [..., K] as ONNX wants them: int64, and inside K axes of these sizes."""
    if any(map(is_free, sizes)):
        raise NotImplementedError("along the batch")
    if isinstance(indices, np.ndarray):
        return integers(indices).clip(0, integers(sizes) - 1)
    indices = apply("Cast", indices, dtype=np.int64, to=TensorProto.INT64)
    return elementwise("Min", elementwise("Max", indices, 0), integers(sizes) - 1)
