"""The primitives that layers are made of: convolutions, products and pools.

Until `layout.py` has run, their nodes keep the channels on the last axis, as JAX does:

    Conv(x [N, ..., C], kernel [K, C / groups, ...], bias [K])
    Dense(x [..., C], kernel [K, C], bias [K]), which is no ONNX operator yet
    MaxPool(x [N, ..., C]) and AveragePool(x [N, ..., C])
"""

import math
from typing import Any

import numpy as np

from cifar_jax.inference.export.onnx import indexing
from cifar_jax.inference.export.onnx.graph import (
    Node,
    Value,
    apply,
    elementwise,
    integers,
    is_free,
    reshape,
    transpose,
)
from cifar_jax.inference.export.onnx.indexing import Shape


def convolution(shape: Shape, x: Value, kernel: Value, **params: Any) -> Value:
    if params["batch_group_count"] != 1 or any(map(is_free, kernel.shape)):
        raise NotImplementedError("with a kernel for each image")
    # Each of these lists its array's axes as batch (or output), channels, then space.
    inputs, weights, outputs = params["dimension_numbers"]
    x = transpose(x, [inputs[0], *inputs[2:], inputs[1]])
    order = [outputs[0], *outputs[2:], outputs[1]]
    zero = np.zeros((), x.dtype)
    x = indexing.dilate(x, (1, *params["lhs_dilation"], 1), zero)  # a transposed convolution
    pads = integers(params["padding"])
    crops = {a: slice(-min(low, 0), min(high, 0) or None) for a, (low, high) in enumerate(pads, 1)}
    result = apply(
        "Conv",
        indexing.cut(x, crops),
        transpose(kernel, weights),
        np.zeros(shape[outputs[1]], x.dtype),
        shape=[shape[axis] for axis in order],
        strides=list(params["window_strides"]),
        pads=pads.clip(0).T.ravel().tolist(),
        dilations=list(params["rhs_dilation"]),
        group=params["feature_group_count"],
    )
    return transpose(result, np.argsort(order))


def product(shape: Shape, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_own = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_own = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]
    batch, rows = [x.shape[axis] for axis in x_batch], [x.shape[axis] for axis in x_own]
    inner, columns = (math.prod(y.shape[axis] for axis in axes) for axes in (y_summed, y_own))
    if is_free(inner):
        raise NotImplementedError("along the batch")
    x = transpose(x, [*x_batch, *x_own, *x_summed])
    y = reshape(transpose(y, [*y_batch, *y_summed, *y_own]), [*batch, inner, columns])
    if isinstance(y, np.ndarray) and not batch and y.dtype == np.float32:
        inputs = reshape(x, [*rows, inner]), y.T, np.zeros(columns, y.dtype)
        return reshape(apply("Dense", *inputs, shape=[*rows, columns]), shape)
    x = reshape(x, [*batch, math.prod(rows), inner])
    return reshape(apply("MatMul", x, y, shape=[*x.shape[:-1], columns]), shape)


def max_pool(shape: Shape, x: Value, **params: Any) -> Value:
    return _pool("MaxPool", shape, x, params)


def min_pool(shape: Shape, x: Value, **params: Any) -> Value:
    return elementwise("Neg", max_pool(shape, elementwise("Neg", x), **params))


def sum_pool(shape: Shape, x: Value, **params: Any) -> Value:
    means = _pool("AveragePool", shape, x, params, count_include_pad=1)
    return elementwise("Mul", means, math.prod(params["window_dimensions"]))


def _pool(op: str, shape: Shape, x: Value, params: dict[str, Any], **attributes: Any) -> Value:
    window, strides = integers(params["window_dimensions"]), integers(params["window_strides"])
    pads, dilations = integers(params["padding"]), integers(params["window_dilation"])
    if set(params["base_dilation"]) != {1} or (pads >= window[:, None]).any() or (pads < 0).any():
        raise NotImplementedError(
            "with dilated input, or padding that is negative or fills a window"
        )
    moving = np.flatnonzero((window > 1) | (strides > 1)).tolist()
    if any(is_free(x.shape[axis]) for axis in moving):
        raise NotImplementedError("along the batch")
    if x.ndim == 4 and set(moving) <= {1, 2}:
        moving = [1, 2]
    if not moving:
        return x
    # ONNX pools over all axes but two, so the others are merged into a batch and channels.
    *batch, channels = [axis for axis in range(x.ndim) if axis not in moving]
    order = [*batch, *moving, channels]
    count = math.prod(shape[axis] for axis in batch)
    pooled: Node = apply(
        op,
        reshape(transpose(x, order), [count, *(x.shape[a] for a in (*moving, channels))]),
        shape=[count, *(shape[axis] for axis in (*moving, channels))],
        kernel_shape=window[moving].tolist(),
        strides=strides[moving].tolist(),
        pads=pads[moving].T.ravel().tolist(),
        **({"dilations": dilations[moving].tolist()} if dilations.max() > 1 else {}),
        **attributes,
    )
    return transpose(reshape(pooled, [shape[axis] for axis in order]), np.argsort(order))
