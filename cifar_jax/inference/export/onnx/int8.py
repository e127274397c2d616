"""Static int8 quantization, in the form of QuantizeLinear and DequantizeLinear around layers.

Activations get one uint8 scale for each tensor, and weights one int8 scale for each output channel.
The runtime turns a layer between such nodes into its integer kernel.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import TensorProto
from scipy.special import expit

from cifar_jax.inference.export.onnx.folding import affine, fold_backwards
from cifar_jax.inference.export.onnx.graph import (
    Node,
    Value,
    apply,
    elementwise,
    ordered,
    readers,
)
from cifar_jax.inference.export.onnx.ranges import Levels, measure

# x86 processors without VNNI add pairs of products in 16 bits, and overflow with larger weights.
PRODUCT_LEVELS = 63
STORAGE_LEVELS = 127
# These only pick or clip numbers, so they give the same before rounding as after it.
PICKING = ("MaxPool", "Relu", "Clip")
# These have an integer kernel, which is used where all their inputs are integers already.
INTEGER = ("Add", "Mul", "Concat", "LeakyRelu", "Sigmoid")
FUSED = ("Relu", "LeakyRelu", "Sigmoid", "Tanh")


class Quantizer:
    """Writes a graph, whose channels are still last, with any choice of its layers in int8.

    Args:
        output: The graph.
        pixels: uint8 [N, S, S, 3], the images to calibrate on.
    """

    def __init__(self, output: Node, pixels: np.ndarray) -> None:
        self.nodes, self.readers = ordered(output), readers(output)
        self.layers = [
            node
            for node in self.nodes
            if node.op in ("Conv", "Dense") and isinstance(node.inputs[1], np.ndarray)
        ]
        tensors = {layer.inputs[0] for layer in self.layers} | self._integer_tensors(self.layers)
        tensors |= {self._last_pick(x) for x in tensors}
        self.ranges = measure([node for node in self.nodes if node in tensors], pixels)
        self._levels = functools.cache(self._choose_levels)

    def graph(self, integer: Collection[Node], stored: dict[Node, Any]) -> Node:
        """The graph with the layers `integer` in int8.

        The others compute in float32, from weights that are stored in the type that `stored`
        gives for the layer, if it gives one: int8 or float16.
        """
        rounded = self._integer_tensors(integer)
        new: dict[Any, Any] = {}
        entries: dict[Node, Node] = {}  # float tensors, as rounded for the layers that read them
        for node in self.nodes:
            inputs = [new[x] if isinstance(x, Node) else x for x in node.inputs]
            x = node.inputs[0] if node.inputs else None
            if node in integer or (node in rounded and node.op == "MaxPool"):
                if x not in rounded:
                    inputs[0] = self._enter(node, new[x], entries)
                if node in integer:
                    inputs[1:] = self._integer_weights(node, inputs[0], x in rounded)
            elif node in stored:
                inputs[1:] = self._stored_weights(node, stored[node])
            new[node] = node.reading(*inputs)
            if node in rounded and node.op in ("Relu", "Clip"):
                new[node] = inputs[0]  # Its input's range has clipped already.
            elif node in rounded:
                new[node] = _round(new[node], self._levels(node))
        return fold_backwards(new[self.nodes[-1]])

    def _integer_tensors(self, integer: Collection[Node]) -> set[Node]:
        """The tensors that are held as uint8, when these layers are integer ones."""
        found: set[Node] = set()
        for node in self.nodes:
            given = [isinstance(x, Node) and x in found for x in node.inputs]
            if node.op == "Conv":
                held = node in integer
            elif node.op == "Dense":
                # Without rounding, the runtime would fuse it and its activation in float.
                fused = node.ndim == 2 and any(n.op in FUSED for n in self.readers[node])
                held = node in integer and fused
            elif node.op in ("Relu", "Clip"):
                held = given[0] and len(self.readers[node.inputs[0]]) == 1
            elif node.op == "MaxPool":
                held = given[0] or all(n in integer for n in self.readers[self._last_pick(node)])
            else:
                held = node.op in INTEGER and all(given)
            if held:
                found.add(node)
        return found

    def _last_pick(self, node: Node) -> Node:
        """The end of the chain of pools and clips that follows a tensor. All share its range."""
        while len(self.readers[node]) == 1 and self.readers[node][0].op in PICKING:
            (node,) = self.readers[node]
        return node

    def _choose_levels(self, node: Node) -> Levels:
        """Few levels are spent on negative numbers that an activation is about to flatten."""
        node = self._last_pick(node)
        given, after = self.ranges[node], self.readers[node]
        ops = sorted(reader.op for reader in after)
        if ops == ["LeakyRelu"]:
            slope = after[0].attributes["alpha"]
            return given.best_levels(lambda x: np.where(x > 0, x, slope * x))
        if ops in (["Gelu"], ["HardSwish"], ["Mul", "Sigmoid"]):
            return given.best_levels(lambda x: x * expit(x))  # SiLU, which the others are close to
        return given.best_levels(lambda x: x)

    def _smoothing(self, x: Node) -> tuple[np.ndarray, np.ndarray]:
        """What to subtract from and divide each channel of a dense layer's input by.

        A transformer has a few channels far larger than the rest, which would take up the whole
        range. Half of that imbalance, in logarithms, is moved into the weights (SmoothQuant).
        """
        low, high, *_ = self.ranges[x]
        centre = (low + high) / 2 if x.op == "LayerNormalization" else 0 * low
        reach = np.maximum(high - centre, centre - low)
        layers = [layer for layer in self.readers[x] if layer.op == "Dense"]
        weights = np.max([abs(layer.inputs[1]).max(0) for layer in layers], axis=0)
        reach, weights = (np.maximum(v, 1e-3 * np.median(v) + 1e-12) for v in (reach, weights))
        return centre, np.sqrt(reach / weights)

    def _enter(self, node: Node, new: Node, entries: dict[Any, Node]) -> Node:
        """The float input of an integer node, rounded."""
        x = node.inputs[0]
        if x.op == "Cast" and x.inputs[0].dtype == np.uint8:  # pixels need no rounding
            return _dequantize(new.inputs[0], np.array(1, np.float32), np.array(0, np.uint8))
        if not _is_smoothed(node):
            return _round(new, self._levels(x))
        if x not in entries:
            centre, divisor = self._smoothing(x)
            smooth = affine(new, 1 / divisor, -centre / divisor)
            # Nothing is clipped: a transformer relies on its few huge values.
            low, high = ((end - centre) / divisor for end in self.ranges[x][:2])
            entries[x] = _round(smooth, Levels.spanning(low.min(), high.max()))
        return entries[x]

    def _integer_weights(self, layer: Node, rounded: Node, as_given: bool) -> list[Value]:
        x, weights, bias = layer.inputs
        sample, levels = np.concatenate(self.ranges[x].samples), Levels(*rounded.inputs[1:])
        if _is_smoothed(layer) and not as_given:
            centre, divisor = self._smoothing(x)
            weights, bias = weights * divisor, bias + weights @ centre
            sample = (sample - centre) / divisor
        least = abs(bias) / levels.step / 2**30  # so that the bias fits in int32
        whole, scales = _round_weights(weights, PRODUCT_LEVELS, least)
        # Rounding errors do not average to zero, but the bias can make up for their mean.
        bias = bias + _mean_output(layer, weights, sample)
        bias -= _mean_output(layer, whole, levels.round(sample)) * scales
        bias_scales, zeros = scales * levels.step, np.zeros(len(scales), np.int32)
        return [
            _dequantize(whole, scales, zeros.astype(np.int8), axis=0),
            _dequantize(np.rint(bias / bias_scales).astype(np.int32), bias_scales, zeros, axis=0),
        ]

    def _stored_weights(self, layer: Node, dtype: Any) -> list[Value]:
        """The runtime works out a Cast once, on loading, but a DequantizeLinear at every call."""
        x, weights, bias = layer.inputs
        stored, scales = _round_weights(weights, STORAGE_LEVELS)
        scales = scales.reshape(-1, *[1] * (weights.ndim - 1))
        if dtype == np.float16:
            stored = (weights / scales).astype(np.float16)
        sample = np.concatenate(self.ranges[x].samples)
        bias = bias + _mean_output(layer, weights - stored * scales, sample)
        widened = apply("Cast", stored, dtype=np.float32, to=TensorProto.FLOAT)
        return [elementwise("Mul", widened, scales), bias]


def _is_smoothed(layer: Node) -> bool:
    """A dense layer over tokens or places. One row for each image tells too little of a channel."""
    return layer.op == "Dense" and layer.ndim > 2 and layer.inputs[0].op != "Cast"


def _mean_output(layer: Node, weights: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """What the layer gives on average, with weights [K, C / groups, ...], for inputs [n, C]."""
    groups = layer.attributes.get("group", 1)
    means = np.repeat(sample.mean(0).reshape(groups, -1), len(weights) // groups, axis=0)
    return (weights.reshape(*means.shape, -1).sum(2, np.float32) * means).sum(1)


def _round_weights(weights: np.ndarray, most: int, least_scale: Any = 0) -> tuple[Any, Any]:
    """Weights [K, C, ...] as int8 within ±`most`, and their float32 scales [K]."""
    windows = weights.reshape(*weights.shape[:2], -1)
    scales = np.maximum(abs(windows).max((1, 2)) / most, least_scale + 1e-20, dtype=np.float32)
    whole = _round_keeping_sums(windows / scales[:, None, None]).clip(-most, most)
    return whole.astype(np.int8).reshape(weights.shape), scales


def _round_keeping_sums(windows: np.ndarray) -> np.ndarray:
    """Rounds [..., taps] so that each window's sum is rounded well too (as SQuant does).

    Neighbouring pixels are alike, so the errors of a window's taps add up unless they cancel.
    """
    if windows.shape[-1] == 1:
        return np.rint(windows)
    below = np.floor(windows)
    ranks = (below - windows).argsort(-1).argsort(-1)  # 0 for the tap that is nearest to going up
    return below + (ranks < np.rint((windows - below).sum(-1, keepdims=True)))


def _round(x: Value, levels: Levels) -> Node:
    return _dequantize(apply("QuantizeLinear", x, *levels, dtype=np.uint8), *levels)


def _dequantize(levels: Value, scale: np.ndarray, zero: np.ndarray, **attributes: Any) -> Node:
    return apply("DequantizeLinear", levels, scale, zero, dtype=np.float32, **attributes)
