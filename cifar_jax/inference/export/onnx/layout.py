"""Moves the channels to the front, where ONNX wants them, with no transposes between layers.

Each convolution or pool is put between two transposes. Every operator that follows then works on
the untransposed tensor and hands the transpose on, until it meets the next layer's and cancels.
"""

import numpy as np

from cifar_jax.inference.export.onnx.graph import (
    Node,
    Value,
    apply,
    elementwise,
    integers,
    is_op,
    reshape,
    rewrite,
    transpose,
)

ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Max", "Min", "Pow", "Sqrt", "Reciprocal"),
    *("Exp", "Log", "Erf", "Tanh", "Sigmoid", "Sin", "Cos", "Floor", "Ceil", "Round", "Cast"),
    *("Relu", "LeakyRelu", "PRelu", "Gelu", "HardSwish", "Clip", "Where", "Not", "And", "Or"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("QuantizeLinear", "DequantizeLinear"),
}


def channels_first(output: Node) -> Node:
    """The same function in ONNX's own operators and layout."""
    return rewrite(output, _lower)


def _lower(node: Node) -> Value | None:
    if node.op == "Input":
        return None
    x, *others = node.inputs
    first = [0, node.ndim - 1, *range(1, node.ndim - 1)]
    if node.op in ("Conv", "MaxPool", "AveragePool"):
        shape = tuple(node.shape[axis] for axis in first)
        return transpose(node.reading(transpose(x, first), *others, shape=shape), np.argsort(first))
    if node.op == "Dense":
        return _dense(node)
    if node.op == "Affine":
        return _affine(node)
    if node.op == "Transpose":
        return transpose(x, node.attributes["perm"])
    return _hand_on_transpose(node)


def _is_map(x: Value) -> bool:
    """Whether this is a map [N, H, W, C] that is held with its channels first."""
    return isinstance(x, Node) and x.attributes.get("perm") == [0, 2, 3, 1]


def _dense(node: Node) -> Value | None:
    x, kernel, bias = node.inputs
    if node.ndim == 2:
        return apply("Gemm", x, kernel, bias, shape=node.shape, transB=1)
    rows = reshape(x, [int(np.prod(x.shape[:-1])), x.shape[-1]])
    flat = apply("Gemm", rows, kernel, bias, shape=(rows.shape[0], node.shape[-1]), transB=1)
    return reshape(flat, node.shape)


def _affine(node: Node) -> Value | None:
    x, scale, shift = node.inputs
    for op, constant, neutral in (("Mul", scale, 1), ("Add", shift, 0)):
        if (constant != neutral).any():
            if np.ptp(constant) == 0:
                constant = constant[0]
            elif len(constant) < 8 and x.ndim > 2 and not _is_map(x):
                # The runtime loops over the constant's length, which three colours make short.
                constant = np.broadcast_to(constant, x.shape[-2:])
            step = elementwise(op, x, np.array(constant, np.float32))
            x = _hand_on_transpose(step) or step
    return x


def _hand_on_transpose(node: Node) -> Value | None:
    transposed = next((x for x in node.inputs if is_op(x, "Transpose")), None)
    if not isinstance(transposed, Node):
        return None
    order = transposed.attributes["perm"]  # Axis i is axis order[i] of the tensor beneath.
    back = np.argsort(order).tolist()
    x, *others = node.inputs
    if node.op == "Reshape":
        moved = [axis for axis in order if transposed.inputs[0].shape[axis] > 1]
        return reshape(transposed.inputs[0], node.shape) if moved == sorted(moved) else None
    if node.ndim != len(order):
        return None

    def untransposed(x: Value) -> Value:
        return transpose(reshape(x, (1,) * (node.ndim - x.ndim) + x.shape), back) if x.ndim else x

    op, attributes = node.op, node.attributes
    if op in ELEMENTWISE:
        others = list(map(untransposed, others))
    elif op == "Concat":
        others, attributes = list(map(untransposed, others)), {"axis": order[attributes["axis"]]}
    elif op == "Slice":
        others[2] = integers(order)[others[2]]
    elif op == "Pad":
        others[0] = np.reshape(others[0], (2, -1))[:, back].ravel()
    elif op.startswith("Reduce"):
        others[0] = integers(order)[others[0]]
        if _is_map(x) and list(others[0]) == [2, 3]:
            # Unlike reductions, pools have kernels for int8 and for the runtime's own layout.
            if op == "ReduceMean":
                op, others = "GlobalAveragePool", []
            elif op == "ReduceMax" and node.dtype == np.float32:
                op, others, attributes = "MaxPool", [], {"kernel_shape": x.shape[1:3]}
    else:
        return None
    shape = tuple(node.shape[axis] for axis in back)
    moved_node = node.reading(untransposed(x), *others, op=op, shape=shape, attributes=attributes)
    return transpose(moved_node, order)
