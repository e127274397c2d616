"""Finds the activations and normalisations that ONNX has one operator for.

JAX has taken them apart, and each library or user spells them differently. So a part of the graph
is recognised by what it computes: it and the operator are run on the same random numbers.
"""

from collections.abc import Callable, Iterator

import numpy as np

from cifar_jax.inference.export.onnx.graph import (
    BATCH,
    Node,
    apply,
    elementwise,
    is_free,
    ordered,
    rewrite,
    size_of_one,
    to_model,
)
from cifar_jax.inference.onnx_file import start_session

MAX_NODES = 28  # Flax's LayerNorm, the longest, has 20
PARTS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Pow", "Sqrt", "Reciprocal", "Exp"),
    *("Erf", "Tanh", "Where", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("ReduceMean", "ReduceMax", "Reshape"),
}
# Probes have each of these deviations, so that an epsilon shows, and so does a distant limit.
SCALES = (1e-3, 1.0, 5.0, 1e4)


def fuse(output: Node) -> Node:
    return rewrite(output, _recognise)


def _recognise(node: Node) -> Node | None:
    for source in _sources(node):
        inside = [part for part in ordered(node, start=source) if part is not source]
        for candidate in _candidates(node, source, inside):
            if _agree(node, candidate, source):
                return candidate
    return None


def _sources(node: Node) -> Iterator[Node]:
    """Tensors like the node's from which alone it is computed, along several paths."""
    inputs = {x for x in node.inputs if isinstance(x, Node)}
    waiting, inside, forked = {node}, 0, False
    if node.dtype != np.float32 or not inputs:
        return
    while inside < MAX_NODES:
        # The next to take in is one that no other waiting node needs.
        latest = next((x for x in waiting if x.op in PARTS and not _needed(x, waiting)), None)
        if latest is None:
            return
        waiting = (waiting - {latest}) | {x for x in latest.inputs if isinstance(x, Node)}
        inside, forked = inside + 1, forked or len(waiting) > 1
        if forked and len(waiting) == 1:
            (source,) = waiting
            if (source.shape, source.dtype) == (node.shape, node.dtype):
                yield source
            forked = False


def _needed(node: Node, waiting: set[Node]) -> bool:
    return any(node in _parts_before(other) for other in waiting - {node})


def _parts_before(node: Node) -> set[Node]:
    found, level = set[Node](), {node}
    for _ in range(MAX_NODES):
        level = {x for y in level if y.op in PARTS for x in y.inputs if isinstance(x, Node)} - found
        found |= level
    return found


def _candidates(node: Node, x: Node, inside: list[Node]) -> Iterator[Node]:
    """The operators that the nodes `inside` might add up to, going by those among them."""
    ops = {part.op for part in inside}
    if "ReduceMean" in ops:
        if "Exp" in ops:
            yield apply("Softmax", x, axis=-1)
        for part in inside:
            if part.op == "Sqrt":
                yield from _layer_norms(node, x, part)
    elif "Erf" in ops or "Tanh" in ops:
        yield apply("Gelu", x, approximate="none" if "Erf" in ops else "tanh")
    elif ops & {"Where", "Max", "Min", "Abs"}:
        yield apply("HardSwish", x)
        slopes = -_rows(_run(x, [node], lambda shape: -np.ones(shape))[0])[0]
        if np.ptp(slopes) > 0:
            yield elementwise("PRelu", x, slopes)
        else:
            yield apply("LeakyRelu", x, alpha=float(slopes[0])) if slopes[0] else apply("Relu", x)


def _layer_norms(node: Node, x: Node, root: Node) -> Iterator[Node]:
    (total,) = root.inputs
    constants = total.inputs if isinstance(total, Node) and total.op == "Add" else []
    for epsilon in constants:
        if isinstance(epsilon, np.ndarray) and epsilon.size == 1:
            ones = np.ones(x.shape[-1], np.float32)
            plain = apply("LayerNormalization", x, ones, 0 * ones, epsilon=epsilon.item())
            theirs, ours = (_rows(y).astype(float) for y in _run(x, [node, plain], _normal))
            gains = (theirs * ours).sum(0) / np.maximum((ours * ours).sum(0), 1e-30)
            yield plain.reading(x, gains.astype(np.float32), 0 * ones)


def _agree(first: Node, second: Node, source: Node) -> bool:
    def probe(shape: tuple[int, ...]) -> np.ndarray:
        rows = _rows(_normal(shape))
        return (rows * np.resize(SCALES, len(rows))[:, None]).reshape(shape)

    theirs, ours = map(_rows, _run(source, [first, second], probe))
    return bool((abs(theirs - ours) <= 2e-5 * abs(theirs).max(-1, keepdims=True)).all())


def _run(source: Node, outputs: list[Node], make: Callable[..., np.ndarray]) -> list[np.ndarray]:
    """The outputs when `source` is `make(shape)`, for a batch of at least 64 rows."""
    images = -(-64 * source.shape[-1] // size_of_one(source))
    shape = tuple(n // BATCH * images if is_free(n) else n for n in source.shape)
    model = to_model({f"output_{i}": node for i, node in enumerate(outputs)}, source)
    session = start_session(model.SerializeToString(), optimise=False)
    return session.run(None, {"pixels": make(shape).astype(np.float32, copy=False)})


def _normal(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])
