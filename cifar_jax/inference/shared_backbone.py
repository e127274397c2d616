"""Folds and seeds that fitted only a head have one backbone, which need run only once an image."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cifar_jax.inference.net import Net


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


@dataclasses.dataclass(frozen=True, eq=False)
class _HeadOnly(Net):
    shared: _LastFeatures = dataclasses.field(kw_only=True)

    def probabilities(self, pixels: np.ndarray, windows: np.ndarray) -> np.ndarray:
        head = jax.device_get(self.variables["params"]["head"])
        logits = (self.shared(pixels, windows) @ head["kernel"] + head["bias"]) / self.temperature
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)


def share_backbone(nets: Sequence[Net]) -> Sequence[Net]:
    """Nets with the same answers that share their work, if only their dense heads differ."""
    first, *others = nets
    if not others or not all(_same_backbone(first, net) for net in others):
        return nets
    shared, sharing = _LastFeatures(first), []
    for net in nets:
        params = {**first.variables["params"], "head": net.variables["params"]["head"]}
        fields = {field.name: getattr(net, field.name) for field in dataclasses.fields(Net)}
        fields["variables"] = {**first.variables, "params": params}  # the copies can be freed
        sharing.append(_HeadOnly(**fields, shared=shared))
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
