"""What is exported: a run's prediction on the plain view, in float32, as one pure function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from cifar_jax.data import Decoding
from cifar_jax.errors import UserError
from cifar_jax.inference.backend import plain
from cifar_jax.inference.ensemble import Answers, combine
from cifar_jax.inference.net import Net
from cifar_jax.inference.run import Run


class Program:
    """A run's nets, which all take the pixels that `decoding` gives."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.nets = [
            dataclasses.replace(net, model=net.model.clone(dtype=jnp.dtype("float32")))
            for net in run.nets
        ]
        self.decoding = _common_decoding(run)
        size, crops = self.decoding.image_size, {net.input_size for net in self.nets}
        self.image_shape = (size, size, 3)
        self.input_size = crops.pop() if len(crops) == 1 else size

    @property
    def description(self) -> dict[str, Any]:
        """What a user of the file must know, in JSON's types."""
        return {
            "class_names": self.run.class_names,
            "image_size": self.decoding.image_size,
            "input_size": self.input_size,
            "decoding": self.decoding.to_json(),
        }

    def predict(self, pixels: Any, ask: Callable[[Net, Any], Any] = Net.predict) -> Any:
        """uint8 [N, S, S, 3] to float32 probabilities [N, C]. It can be traced."""
        each = [ask(net, self._for_member(net, pixels)) for net in self.nets]
        if len(each) == 1:
            return each[0]
        answers = [
            Answers(probabilities[None][..., columns], np.ones(1, np.float32))
            for probabilities, columns in zip(each, self.run.columns, strict=True)
        ]
        return combine(answers, self.run.combine)

    def expected(self, pixels: np.ndarray) -> np.ndarray:
        """The same by the run's own path and kernels, to check a file against."""
        return self.predict(pixels, plain)

    def _for_member(self, net: Net, pixels: Any) -> Any:
        """Pixels that were scaled from the common range of values, as if from the net's own."""
        if net.decoding == self.decoding:
            return pixels
        ranges: Any = self.decoding.value_range, net.decoding.value_range
        (black, white), (low, high) = ranges
        gain, shift = (white - black) / (high - low), 255 * (black - low) / (high - low)
        # Whole 256ths are exact in float32, so that every runtime rounds the result alike.
        levels = pixels * np.float32(round(256 * gain) / 256) + np.float32(round(256 * shift) / 256)
        return levels.round().clip(0, 255).astype(np.uint8)


def _common_decoding(run: Run) -> Decoding:
    first, *others = run.decodings
    if not others:
        return first
    # Folds of 16-bit images each fit a range of values. The file takes one that spans them all.
    ranges = [rule.value_range for rule in run.decodings]
    shapes = {(rule.image_size, rule.fit) for rule in run.decodings}
    if len(shapes) == 1 and all(isinstance(bounds, tuple) for bounds in ranges):
        lows, highs = zip(*ranges, strict=True)
        return dataclasses.replace(first, value_range=(min(lows), max(highs)))
    rules = " and ".join(
        ", ".join(f"{key}={value}" for key, value in rule.to_json().items()).join("()")
        for rule in run.decodings[:2]
    )
    raise UserError(
        f"One file takes one kind of picture, but these runs decode theirs differently: {rules}. "
        "Export them one by one."
    )
