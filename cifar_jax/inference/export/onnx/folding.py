"""Folds biases, BatchNorm and other constant factors into the weights of their neighbours.

Each sum or product with one constant for each channel first becomes `Affine(x, scale, shift)`,
with float64 vectors along the last axis. Those that no layer takes in are left to `layout.py`.
"""

import numpy as np

from cifar_jax.inference.export.onnx.graph import (
    Node,
    Value,
    apply,
    is_op,
    ordered,
    reshape,
    rewrite,
)

WEIGHTED = ("Conv", "Dense", "LayerNormalization")  # each reads (x, weights [K, ...], bias [K])


def fold(output: Node) -> Node:
    # Backwards first: that keeps the inputs of layers normalised, which suits int8.
    output = rewrite(output, _simplify)
    for rule in (_pool_first, _fold_backwards, _fold_forwards):
        before = None
        while before != (ops := [node.op for node in ordered(output)]):
            before, output = ops, rewrite(output, rule)
    output = rewrite(output, lambda node: _split_prelu(node) if node.op == "Affine" else None)
    return rewrite(rewrite(output, _split_prelu), _as_depthwise)


def fold_backwards(output: Node) -> Node:
    """Folds each Affine into the weights before it, where there are such."""
    return rewrite(output, _fold_backwards)


def affine(x: Value, scale: np.ndarray | float, shift: np.ndarray | float) -> Value:
    """`x * scale + shift`, merged with an `Affine` that gave `x`."""
    if isinstance(x, Node) and x.op == "Affine":
        inner, first_scale, first_shift = x.inputs
        return affine(inner, first_scale * scale, first_shift * scale + shift)
    scale, shift = (np.broadcast_to(np.float64(v), x.shape[-1:]) for v in (scale, shift))
    if np.allclose(scale, 1, rtol=0, atol=1e-7) and not shift.any():
        return x
    return apply("Affine", x, scale, shift)


def _simplify(node: Node) -> Value | None:
    """Operators with a constant become Affine, Relu or Clip, and pads join their layer."""
    if node.op == "Reshape":
        return reshape(node.inputs[0], node.shape)
    if node.op in ("Conv", "MaxPool"):
        return _take_padding(node)
    constants = [x for x in node.inputs if isinstance(x, np.ndarray)]
    if len(node.inputs) != 2 or len(constants) != 1 or node.dtype != np.float32:
        return None
    (constant,), (x,) = constants, (x for x in node.inputs if isinstance(x, Node))
    if x.shape != node.shape or not x.shape or not constant.size or not np.isfinite(constant).all():
        return None
    rows = np.atleast_1d(constant).reshape(-1, constant.shape[-1] if constant.ndim else 1)
    if (rows != rows[0]).any():
        return None
    c, first = rows[0].astype(np.float64), x is node.inputs[0]
    match node.op:
        case "Add":
            return affine(x, 1, c)
        case "Sub":
            return affine(x, 1, -c) if first else affine(x, -1, c)
        case "Mul":
            return affine(x, c, 0)
        case "Div" if first and c.all():
            return affine(x, 1 / c, 0)
        case "Max" if not c.any():
            return apply("Relu", x)
        case "Min" if x.op == "Relu" and c.size == 1 and c > 0:
            return apply("Clip", x.inputs[0], np.zeros((), np.float32), np.array(c[0], np.float32))
    return None


def _take_padding(layer: Node) -> Node | None:
    pad = layer.inputs[0]
    if not isinstance(pad, Node) or pad.op != "Pad":
        return None
    x, widths, value = pad.inputs
    widths = widths.reshape(2, -1)
    pads = widths[:, 1:-1] + np.reshape(layer.attributes["pads"], (2, -1))
    if layer.op == "Conv":
        fits = value == 0
    else:
        never_wins = value == -np.inf or (value == 0 and is_op(x, "Relu"))
        fits = never_wins and (pads < layer.attributes["kernel_shape"]).all()
    if not fits or widths[:, [0, -1]].any() or widths.min() < 0:
        return None
    attributes = {**layer.attributes, "pads": pads.ravel().tolist()}
    return layer.reading(x, *layer.inputs[1:], attributes=attributes)


def _pool_first(pool: Node) -> Value | None:
    """A rising function gives the same after a max pool, where it has fewer numbers to change."""
    if pool.op != "MaxPool" or (before := _own_input(pool)) is None:
        return None
    x, *constants = before.inputs
    rises = {
        "Affine": lambda: np.min(constants[0]) > 0 and not is_op(x, *WEIGHTED),
        "PRelu": lambda: np.min(constants[0]) >= 0,
        "LeakyRelu": lambda: before.attributes["alpha"] >= 0,
    }
    if before.op not in rises or not rises[before.op]():
        return None
    return before.reading(pool.reading(x), *constants, shape=pool.shape)


def _fold_backwards(node: Node) -> Value | None:
    if node.op != "Affine":
        return None
    _, scale, shift = node.inputs
    if (before := _own_input(node)) is None:
        return None
    if (folded := _absorb(before, scale, shift)) is not None:
        return folded
    # A positive factor alone gets further: through a ReLU, say.
    size = np.where(scale == 0, 1, abs(scale))
    if (size != 1).any() and (folded := _absorb(before, size, 0 * shift)) is not None:
        return affine(folded, scale / size, shift)
    return None


def _absorb(node: Node, scale: np.ndarray, shift: np.ndarray) -> Value | None:
    """`node * scale + shift` by a change of weights alone, if that can be had."""
    if node.op in WEIGHTED:
        x, weights, bias = node.inputs
        if not isinstance(weights, np.ndarray) or not isinstance(bias, np.ndarray):
            return None
        scaled = (weights.T * scale).T
        return node.reading(x, scaled.astype("f4"), (bias * scale + shift).astype("f4"))
    if node.op == "Affine":
        return affine(node, scale, shift)
    if (before := _own_input(node)) is None:
        return None
    if node.op == "Reshape" and before.shape[-1:] != node.shape[-1:]:
        # Attention's heads: the last axis was cut into several, and the constants must follow.
        if not before.shape or before.shape[-1] % node.shape[-1]:
            return None
        scale, shift = (np.resize(vector, before.shape[-1]) for vector in (scale, shift))
    commutes = {
        "Reshape": True,
        "MaxPool": scale.min() > 0,
        **dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), scale.min() > 0 and not shift.any()),
    }
    if not commutes.get(node.op) or (folded := _absorb(before, scale, shift)) is None:
        return None
    return node.reading(folded, *node.inputs[1:])


def _fold_forwards(layer: Node) -> Value | None:
    """An Affine on a layer's input joins its weights, and its bias unless the layer pads."""
    if layer.op not in ("Conv", "Dense") or layer.attributes.get("group", 1) != 1:
        return None
    x, weights, bias = layer.inputs
    before = x
    if isinstance(x, Node) and x.op == "Reshape":  # maps that were flattened
        before = x.inputs[0]
    if not is_op(before, "Affine") or not isinstance(weights, np.ndarray):
        return None
    inner, scale, shift = before.inputs
    if x.shape[-1] % before.shape[-1] or (any(layer.attributes.get("pads", ())) and shift.any()):
        return None
    scale, shift = (np.resize(vector, x.shape[-1]) for vector in (scale, shift))
    by_channel = np.moveaxis(weights, 1, -1)
    bias = bias + (by_channel @ shift).reshape(len(bias), -1).sum(1)
    weights = np.moveaxis(by_channel * scale, -1, 1)
    return layer.reading(reshape(inner, x.shape), weights.astype("f4"), bias.astype("f4"))


def _split_prelu(node: Node) -> Value | None:
    """PReLU on a map as `a x + (1 - a) relu(x)`, with an Affine that follows it in both terms.

    The runtime's own PRelu is slow, and has no kernel for int8 or for its convolutions' layout.
    """
    prelu, scale, shift = node.inputs if node.op == "Affine" else (node, 1.0, 0.0)
    if prelu.op != "PRelu" or not _suits_depthwise(prelu):
        return None
    x, slopes = prelu.inputs
    bend = (1 - slopes.astype(np.float64)) * scale
    rectified = apply("Relu", apply("Affine", x, abs(bend), 0 * bend))
    return apply("Add", affine(x, slopes * scale, shift), affine(rectified, np.sign(bend), 0))


def _as_depthwise(node: Node) -> Value | None:
    """An Affine on a map as a 1x1 depthwise convolution, which takes in a ReLU or a sum."""
    if node.op != "Affine" or not _suits_depthwise(node):
        return None
    x, scale, shift = node.inputs
    kernel, bias = np.array(scale, "f4").reshape(-1, 1, 1, 1), np.array(shift, "f4")
    return apply("Conv", x, kernel, bias, group=len(bias))


def _suits_depthwise(node: Node) -> bool:
    """Whether it lies among convolutions, with channels that fill the runtime's vectors."""
    x: Value = node
    while isinstance(x, Node) and x.op in ("Affine", "Add", "Concat", "Relu", "PRelu"):
        x = x.inputs[0]
    return node.ndim == 4 and node.shape[-1] % 8 == 0 and is_op(x, "Conv", "MaxPool", "AveragePool")


def _own_input(node: Node) -> Node | None:
    """The node's first input, if nothing else reads it."""
    first = node.inputs[0] if node.inputs else None
    return first if isinstance(first, Node) and not first.shared else None
