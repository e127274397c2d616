"""A graph of ONNX operators that is easy to rewrite, and its conversion to a file's content."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 20  # the first with Gelu
IR_VERSION = 9  # the oldest that has this opset

# Functions are traced at this batch size, and a size that it divides is then left free. It is a
# prime that no net has for a size. JAX's symbolic sizes would refuse a model that calls `len(x)`.
BATCH = 100_003


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An operator together with the one tensor that it gives."""

    op: str
    inputs: list[Any]  # of Value; which are constants depends on the operator
    shape: tuple[int, ...]
    dtype: np.dtype
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    shared: bool = False  # whether several operators read it, as counted by `rewrite`

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reading(self, *inputs: "Value", **changes: Any) -> "Node":
        """The same operator on other inputs."""
        return dataclasses.replace(self, inputs=list(inputs), **{"shared": False, **changes})


Value = Node | np.ndarray  # An array is a constant.


def apply(op: str, *inputs: Value, shape: Any = None, dtype: Any = None, **attributes: Any) -> Node:
    """A new node, by default of its first input's shape and type."""
    shape = inputs[0].shape if shape is None else shape
    dtype = np.dtype(inputs[0].dtype if dtype is None else dtype)
    return Node(op, list(inputs), tuple(map(int, shape)), dtype, attributes)


def elementwise(op: str, *inputs: Value | float, dtype: Any = None, **attributes: Any) -> Node:
    """A node whose inputs broadcast. Plain numbers take the type of the last tensor."""
    kind = [x for x in inputs if isinstance(x, Node | np.ndarray)][-1].dtype
    values = [x if isinstance(x, Node | np.ndarray) else np.array(x, kind) for x in inputs]
    shape = np.broadcast_shapes(*(x.shape for x in values))
    return apply(op, *values, shape=shape, dtype=kind if dtype is None else dtype, **attributes)


def integers(numbers: Any) -> np.ndarray:
    return np.array(numbers, np.int64)


def is_op(value: Value, *ops: str) -> bool:
    return isinstance(value, Node) and value.op in ops


def is_free(size: int) -> bool:
    """Whether an axis of this size grows with the batch."""
    return size > 0 and size % BATCH == 0


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    if x.op == "Reshape":
        return reshape(x.inputs[0], shape)
    if x.shape == tuple(shape):
        return x
    return apply("Reshape", x, integers([-1 if is_free(n) else n for n in shape]), shape=shape)


def transpose(x: Value, order: Any) -> Value:
    order = [int(axis) for axis in order]
    if isinstance(x, np.ndarray):
        return x.transpose(order)
    if x.op == "Transpose":
        return transpose(x.inputs[0], [x.attributes["perm"][axis] for axis in order])
    if order == sorted(order):
        return x
    return apply("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)


def expand(x: Value, shape: Sequence[int]) -> Value:
    if x.shape == tuple(shape):
        return x
    if isinstance(x, np.ndarray) and not any(map(is_free, shape)):
        return np.broadcast_to(x, shape)
    return apply("Expand", x, shape=shape)  # `to_model` adds the sizes, which need the batch's


def ordered(*outputs: Node, start: Node | None = None) -> list[Node]:
    """The nodes that the outputs need, each after its inputs, going no further than `start`."""
    done: dict[Node, None] = {}
    stack = list(outputs)
    while stack:  # not by recursion, since a net may be thousands of nodes deep
        inputs = [] if stack[-1] is start else stack[-1].inputs
        if waiting := [x for x in inputs if isinstance(x, Node) and x not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def readers(output: Node) -> dict[Node, list[Node]]:
    """For each node, those that read it."""
    found = collections.defaultdict(list)
    for node in ordered(output):
        for x in {x: None for x in node.inputs if isinstance(x, Node)}:
            found[x].append(node)
    return found


def rewrite(output: Node, rule: Callable[[Node], Value | None]) -> Node:
    """A copy of the graph in which each node is replaced by what `rule` gives, unless None.

    The rule sees each node after its inputs have been replaced.
    """
    read_by, new = readers(output), dict[Node, Any]()
    for old in ordered(output):
        node = old.reading(*(new[x] if isinstance(x, Node) else x for x in old.inputs))
        result = rule(node)
        new[old] = result = node if result is None else result
        if isinstance(result, Node):
            result.shared |= len(read_by[old]) > 1
    return new[output]


def to_model(outputs: dict[str, Node], source: Node | None = None) -> onnx.ModelProto:
    """The model that computes these named outputs from `source`, by default the graph's input."""
    nodes = ordered(*outputs.values(), start=source)
    source = source or next(node for node in nodes if node.op == "Input")
    names = {node: name for name, node in outputs.items()} | {source: "pixels"}
    graph = onnx.GraphProto(name="classifier")
    graph.input.append(_describe("pixels", source))
    graph.output.extend(_describe(name, node) for name, node in outputs.items())

    def add(op: str, inputs: Sequence[Value | str], name: str = "", **attributes: Any) -> str:
        name = name or f"{op}_{len(graph.node)}"
        results = [name, f"{name}_indices"] if op == "TopK" else [name]
        graph.node.append(helper.make_node(op, list(map(named, inputs)), results, **attributes))
        graph.node[-1].name = name
        return name

    def named(value: Value | str) -> str:
        if isinstance(value, np.ndarray):
            name = f"constant_{len(graph.initializer)}"
            graph.initializer.append(numpy_helper.from_array(value, name))
            return name
        return value if isinstance(value, str) else names[value]

    def sizes(shape: tuple[int, ...]) -> str:
        per_image = integers([n // BATCH if is_free(n) else 0 for n in shape])
        fixed = integers([0 if is_free(n) else n for n in shape])
        return add("Add", [add("Mul", [add("Shape", [source], end=1), per_image]), fixed])

    for node in nodes:
        if node is not source:
            inputs = [*node.inputs, sizes(node.shape)] if node.op == "Expand" else node.inputs
            names[node] = add(node.op, inputs, names.get(node, ""), **node.attributes)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="cifar_jax"
    )


def size_of_one(node: Node) -> int:
    """How many numbers the node holds for one image."""
    return math.prod(n // BATCH if is_free(n) else n for n in node.shape)


def _describe(name: str, node: Node) -> onnx.ValueInfoProto:
    shape = ["batch" if n == BATCH else None if is_free(n) else n for n in node.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape)
