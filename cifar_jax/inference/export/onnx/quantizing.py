"""Chooses the layers that int8 suits, and leaves the others in float."""

import bisect
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cifar_jax.inference.export.onnx.graph import Node, ordered
from cifar_jax.inference.export.onnx.int8 import Quantizer
from cifar_jax.inference.export.onnx.writing import finish
from cifar_jax.inference.onnx_file import run_session, start_session

logger = logging.getLogger(__name__)

# How far the logits may move, as a share of their spread over the classes. Accuracy on training
# images could not tell: a net is so sure of those that even much noise changes no answer.
TOLERANCE = 0.05
RANKING_PIXELS = 2**18  # of the images on which each layer is tried by itself
SMALL_SHARE = 0.05  # of all weights, up to which the classifier's are left as they are

# A layer that gives up int8 arithmetic, and the type that its weights are then stored in.
Retreat = tuple[Node, Any]


class Quantized(NamedTuple):
    graph: Node
    integer_layers: int
    layers: int


def quantize(output: Node, pixels: np.ndarray, tolerance: float = TOLERANCE) -> Quantized:
    """The graph with as many layers in int8 as the tolerance allows.

    Of the training images uint8 [N, S, S, 3], a fifth measure the error and the rest the ranges.
    """
    trial, calibration = pixels[::5], np.delete(pixels, np.s_[::5], axis=0)
    quantizer = Quantizer(output, calibration if len(calibration) else trial)
    layers, error = quantizer.layers, _error_meter(output, trial)

    # A classifier takes next to no time, and nothing after it averages its errors out.
    inner = set(ordered(*(layer.inputs[0] for layer in layers)))
    heads = [layer for layer in layers if layer not in inner and layer.op == "Dense"]
    body = [layer for layer in layers if layer not in heads]
    large_heads = heads if _weights(heads) > SMALL_SHARE * _weights(layers) else []

    def after(retreats: Sequence[Retreat]) -> Quantized:
        stored = dict.fromkeys(large_heads, np.int8) | dict(retreats)
        integer = set(body) - set(stored)
        return Quantized(quantizer.graph(integer, stored), len(integer), len(layers))

    if error((whole := after([])).graph) <= tolerance:
        return whole
    logger.info("int8 throughout is too coarse. Trying each of %d layers by itself.", len(body))
    few = trial[: max(RANKING_PIXELS // trial.shape[1] ** 2, 4)]
    retreats = _ranked(quantizer, body, large_heads, _error_meter(output, few), tolerance)

    @functools.cache
    def enough(count: int) -> bool:
        return error(after(retreats[:count]).graph) <= tolerance

    return after(retreats[: bisect.bisect_left(range(len(retreats)), True, lo=1, key=enough)])


def _ranked(
    quantizer: Quantizer,
    body: list[Node],
    heads: list[Node],
    error: Callable[[Node], float],
    tolerance: float,
) -> list[Retreat]:
    """Each layer can give way twice, to float arithmetic and to finer weights. The worst first."""
    arithmetic = {layer: error(quantizer.graph({layer}, {})) for layer in body}
    gains = {(layer, np.int8): alone for layer, alone in arithmetic.items()}
    for layer in (*body, *heads):
        alone = arithmetic.get(layer, np.inf)
        # Storage does at most the harm that arithmetic does, and is seldom worth measuring.
        harm = error(quantizer.graph((), {layer: np.int8})) if alone > tolerance / 2 else 0
        gains[layer, np.float16] = min(harm, alone)  # type: ignore[index]
    return sorted(gains, key=lambda retreat: -gains[retreat])


def _error_meter(reference: Node, pixels: np.ndarray) -> Callable[[Node], float]:
    """Gives how far a graph's logits are from the reference's, relative to their spread."""

    def logits(graph: Node) -> np.ndarray:
        session = start_session(finish(graph).SerializeToString())
        values = np.log(run_session(session, pixels) + 1e-30)
        return values - values.mean(-1, keepdims=True)

    expected = logits(reference)
    spread = np.linalg.norm(expected) + 1e-30
    return lambda graph: float(np.linalg.norm(logits(graph) - expected) / spread)


def _weights(layers: list[Node]) -> int:
    return sum(layer.inputs[1].size for layer in layers)
