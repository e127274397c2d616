"""Test-time augmentation and ensembles: several answers for each image, and how they become one."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cifar_jax.inference.backend import Backend
from cifar_jax.transforms.views import ViewSet, view_set

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from cifar_jax.runs.folder import RunFolder

_view_set = functools.cache(view_set)


class Answers(NamedTuple):
    """One model's answers. The first view is always the plain one."""

    probabilities: np.ndarray  # float32 [V, N, C]
    weights: np.ndarray  # float32 [V], summing to 1


@dataclasses.dataclass(frozen=True)
class Views:
    """The views of each image that a model is shown.

    Attributes:
        name: A set that `view_set` knows.
        mirrored: Whether the set keeps its mirror images.
        confident: Images whose plain view reaches this probability are shown no other view.
    """

    name: str = "plain"
    mirrored: bool = True
    confident: float = 1.0

    def __str__(self) -> str:
        if self.mirrored or self.name == "plain":
            return self.name
        return "plain" if self.name == "mirror" else f"{self.name} without mirroring"

    def of(self, backend: Backend) -> ViewSet:
        size, crop = backend.decoding.image_size, backend.input_size
        return _view_set(self.name, image_size=size, crop=crop, mirrored=self.mirrored)

    def ask(self, backend: Backend, pixels: np.ndarray) -> Answers:
        """The model's answers for uint8 [N, S, S, 3]."""
        windows, weights = self.of(backend)
        if self.confident == 1 or len(windows) == 1:
            return Answers(backend.probabilities(pixels, windows), weights)
        # Further views seldom change a confident answer, so only doubtful images pay for them.
        probabilities = backend.probabilities(pixels, windows[:1]).repeat(len(windows), axis=0)
        doubtful = np.flatnonzero(probabilities[0].max(-1) < self.confident)
        if len(doubtful):
            probabilities[1:, doubtful] = backend.probabilities(pixels[doubtful], windows[1:])
        return Answers(probabilities, weights)


class Member(NamedTuple):
    """One model of a run. An ONNX file has no folder and no settings."""

    backend: Backend
    views: Views
    folder: "RunFolder | None" = None
    config: "ConfigDict | None" = None


def combine(answers: Iterable[Answers], rule: str) -> Any:
    """Several models' answers to float32 [N, C] that sums to 1, by "mean" or "median".

    The probabilities may be JAX arrays, so that an exported ensemble follows the same rule.
    """
    merged: Any
    if rule == "median":  # one median over all views of all models
        views: Any = [one.probabilities for one in answers]
        xp = views[0].__array_namespace__()
        merged = xp.median(xp.concatenate(views), axis=0)
        merged += np.finfo(np.float32).tiny  # certain views that all disagree leave only zeros
    else:
        merged = sum((one.weights[:, None, None] * one.probabilities).sum(0) for one in answers)
    return merged / merged.sum(-1, keepdims=True)
