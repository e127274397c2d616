"""Folds and seeds that fitted only a head have one backbone, which need run only once an image."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cifar_jax.inference.net import Net

# From uint8 pixels [N, S, S, 3] and windows [V, 4] to float32 [V, N, F].
Features = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _LastFeatures:
    """A net's features, of which the latest batch's are kept for the next member that asks."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self._last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def __call__(self, pixels: np.ndarray, windows: np.ndarray) -> np.ndarray:
        last = self._last
        if not (last and np.array_equal(last[0], pixels) and np.array_equal(last[1], windows)):
            features = np.stack([self._net.features(pixels, window) for window in windows])
            last = self._last = pixels.copy(), windows.copy(), features
        return last[2]


class Head(NamedTuple):
    """A dense last layer, on the host."""

    kernel: np.ndarray  # float32 [F, C]
    bias: np.ndarray  # float32 [C]

    def probabilities(self, features: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        logits = (features @ self.kernel + self.bias) / temperature
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)


@dataclasses.dataclass(frozen=True, eq=False)
class HeadOnly(Net):
    """A `Net` that computes only its head, and is given its backbone's features."""

    given: Features = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, net: Net, given: Features) -> "HeadOnly":
        fields = {field.name: getattr(net, field.name) for field in dataclasses.fields(Net)}
        return cls(**fields, given=given)

    def probabilities(self, pixels: np.ndarray, windows: np.ndarray) -> np.ndarray:
        head = Head(**jax.device_get(self.variables["params"]["head"]))
        return head.probabilities(self.given(pixels, windows), self.temperature)


def share_backbone(nets: Sequence[Net]) -> Sequence[Net]:
    """Nets with the same answers that share their work, if only their dense heads differ."""
    first, *others = nets
    if not others or not all(_same_backbone(first, net) for net in others):
        return nets
    shared, sharing = _LastFeatures(first), []
    for net in nets:
        params = {**first.variables["params"], "head": net.variables["params"]["head"]}
        variables = {**first.variables, "params": params}  # so that the copies can be freed
        sharing.append(HeadOnly.of(dataclasses.replace(net, variables=variables), shared))
    return sharing


def _same_backbone(first: Net, second: Net) -> bool:
    def arrays(net: Net) -> Any:
        params = {**net.variables["params"], "head": None}
        return jax.tree.flatten(({**net.variables, "params": params}, net.preprocess))

    (ours, layout), (theirs, other_layout) = arrays(first), arrays(second)
    same_form = (first.model, first.input_size, layout) == (
        second.model,
        second.input_size,
        other_layout,
    )
    return same_form and all(map(np.array_equal, ours, theirs))
