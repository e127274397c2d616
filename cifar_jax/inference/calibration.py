"""What is settled on held-out images after training: which views help, and the temperature."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cifar_jax.data import Split
from cifar_jax.errors import UserError
from cifar_jax.files import write_json
from cifar_jax.inference.backend import Backend, chunk_size, chunks
from cifar_jax.inference.ensemble import Answers, Views, combine

FILE = "calibration.json"
MOST_OUTPUTS = 2**22  # images x views x classes kept in memory
LEAST_IMAGES = 256
LOG_TEMPERATURE_RANGE = 4.0
Z_ONE_SIDED_95 = 1.645


@dataclasses.dataclass(frozen=True)
class Calibration:
    """`weights` is the `fingerprint` of the variables that the temperature was fitted for."""

    views: str
    mirrored: bool
    temperature: float
    weights: int

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Calibration | None":
        """None for a run that has not ended, or that is of format 1."""
        try:
            return cls(**json.loads((folder / FILE).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise UserError(f"{folder / FILE} is damaged. Restore a copy of the run.") from error


def fingerprint(variables: Mapping[str, Any]) -> int:
    """Tells one checkpoint of a run from another, by the first values of each array."""
    checksum = 0
    for _, value in sorted(variables.items()):
        part = fingerprint(value) if isinstance(value, Mapping) else np.ravel(value)[:256]
        checksum = zlib.crc32(np.asarray(part).tobytes(), checksum)
    return checksum


def trained_views(views: Views, augment: ConfigDict) -> Views:
    """`views`, less the mirror images or the moved windows if training showed none."""
    turns_over = augment.flip_vertical and augment.rotate  # together they mirror too
    mirrors = augment.flip != "none" or augment.views != "plain" or turns_over
    shifts = augment.pad or augment.random_crop or augment.views not in ("plain", "mirror")
    moves = shifts or augment.trivial or min(augment.zoom, augment.resized_crop) < 1
    if not moves and views.name != "plain":
        views = dataclasses.replace(views, name="mirror")
    return dataclasses.replace(views, mirrored=views.mirrored and bool(mirrors))


def held_out_answers(backend: Backend, views: Views, val: Split) -> tuple[Answers, np.ndarray]:
    """Every view's answers for as many held-out images as fit in memory, and their labels [N]."""
    windows, weights = views.of(backend)
    outputs = len(windows) * len(backend.class_names)
    count = min(len(val), max(MOST_OUTPUTS // outputs, LEAST_IMAGES))
    sample = np.sort(np.random.default_rng(0).choice(len(val), count, replace=False))
    parts = [
        backend.probabilities(val.take(sample[rows]), windows)
        for rows in chunks(count, chunk_size(val.image_size, outputs))
    ]
    return Answers(np.concatenate(parts, axis=1), weights), val.labels[sample]


def choose_views(
    backend: Backend, views: Views, answers: Answers, labels: np.ndarray, rule: str
) -> tuple[Views, Answers]:
    """Keep `views` unless a part of them is better by more than chance, by a sign test."""
    windows = views.of(backend).windows.tolist()
    chosen, correct = (views, answers), combine([answers], rule).argmax(-1) == labels
    for fewer in _parts_of(views):
        own = fewer.of(backend)
        rows = [windows.index(window) for window in own.windows.tolist()]
        candidate = Answers(answers.probabilities[rows], own.weights)
        also_correct = combine([candidate], rule).argmax(-1) == labels
        gain, changed = also_correct.sum() - correct.sum(), (also_correct != correct).sum()
        if gain > Z_ONE_SIDED_95 * np.sqrt(changed):
            chosen, correct = (fewer, candidate), also_correct
    return chosen


def fit_temperature(answers: Answers, labels: np.ndarray, rule: str = "mean") -> float:
    """The divisor of the logits under which the combined views make the labels likeliest.

    `answers` are at temperature 1. A standard normal prior on the temperature's logarithm keeps it
    near 1 where there are few images, and above 0 where all of them are right.
    """
    tiny = np.finfo(np.float32).tiny
    logits = np.log(np.maximum(answers.probabilities, tiny))
    logits -= logits.max(-1, keepdims=True)

    @functools.cache
    def cost(log_temperature: float) -> float:
        views = np.exp(logits * np.float32(np.exp(-log_temperature)))
        views /= views.sum(-1, keepdims=True)
        true = combine([Answers(views, answers.weights)], rule)[np.arange(len(labels)), labels]
        return -np.log(np.maximum(true, tiny), dtype=float).sum() + log_temperature**2 / 2

    best, step = 0.0, LOG_TEMPERATURE_RANGE / 2
    while step > 1e-3:  # the cost has one valley, so halving the step closes in on it
        best, step = min((best, best - step, best + step), key=cost), step / 2
    return float(np.exp(best))


def _parts_of(views: Views) -> Iterator[Views]:
    if views.name != "plain":
        yield dataclasses.replace(views, mirrored=False)
        yield dataclasses.replace(views, name="mirror")
        yield dataclasses.replace(views, name="plain")
