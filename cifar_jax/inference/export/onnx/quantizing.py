"""Chooses the layers that int8 suits, and leaves the others in float."""

import bisect
import functools
from typing import NamedTuple

import numpy as np

from cifar_jax.inference.export.onnx.graph import Node, ordered, to_model
from cifar_jax.inference.export.onnx.int8 import Quantizer
from cifar_jax.inference.export.onnx.layout import channels_first
from cifar_jax.inference.onnx_file import run_session, start_session

# How far the logits may move, as a share of their spread over the classes. Accuracy on training
# images could not tell: a net is so sure of those that even much noise changes no answer.
TOLERANCE = 0.05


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
    layers = quantizer.layers
    total = sum(layer.inputs[1].size for layer in layers)

    # A classifier takes next to no time, and nothing after it averages its errors out.
    inner = set(ordered(*(layer.inputs[0] for layer in layers)))
    heads = {layer for layer in layers if layer not in inner and layer.op == "Dense"}
    kept = heads if sum(head.inputs[1].size for head in heads) < 0.05 * total else set()

    # Each layer can give way twice: to float arithmetic, then to finer weights. The noisiest first.
    retreats = [
        (noise, step, layer)
        for layer in layers
        for step, noise in enumerate(quantizer.noise(layer))
        if layer not in (kept if step else heads)
    ]
    retreats.sort(key=lambda retreat: -retreat[0])

    def after(count: int) -> Quantized:
        stored = dict.fromkeys(heads - kept, np.int8)
        stored |= {layer: (np.int8, np.float16)[step] for _, step, layer in retreats[:count]}
        integer = set(layers) - heads - set(stored)
        return Quantized(quantizer.graph(integer, stored), len(integer), len(layers))

    expected = _logits(output, trial)

    @functools.cache
    def fits(count: int) -> bool:
        error = _logits(after(count).graph, trial) - expected
        return bool(np.linalg.norm(error) <= tolerance * np.linalg.norm(expected))

    # Most nets need few retreats or none, so the search starts there and doubles its stride.
    limit = 0
    while limit < len(retreats) and not fits(limit):
        limit = min(2 * limit + 1, len(retreats))
    return after(bisect.bisect_left(range(limit), True, lo=limit // 2, key=fits))


def _logits(output: Node, pixels: np.ndarray) -> np.ndarray:
    model = to_model({"probabilities": channels_first(output)})
    logits = np.log(run_session(start_session(model.SerializeToString()), pixels) + 1e-30)
    return logits - logits.mean(-1, keepdims=True)
