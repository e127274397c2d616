"""Score a run, an ensemble or an ONNX file on labelled images that it was not trained on."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cifar_jax import metrics
from cifar_jax.data import Decoding, Split, fit_images
from cifar_jax.data.families import family_numbers
from cifar_jax.errors import UserError
from cifar_jax.inference.backend import CHUNK_OUTPUTS, chunks, metered
from cifar_jax.inference.held_out import HeldOut, held_out, labelled
from cifar_jax.inference.run import Run

MOST_CHUNKS_AT_ONCE = 8


class _Share(NamedTuple):
    """Some of the images, and the members that score them."""

    run: Run
    places: np.ndarray  # int [n], rising: where these images stand among all
    decoded: Mapping[Decoding, Split]  # the same n images, by each of the members' rules

    @property
    def images(self) -> Split:
        return next(iter(self.decoded.values()))

    def among(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `places` are this share's, as a mask, and their indices in the share."""
        indices = self.places.searchsorted(places) % len(self.places)
        own = self.places[indices] == places
        return own, indices[own]


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """The answers for N images. Its size does not grow with N x C until `probabilities` is read.

    Attributes:
        split: What the images are called, such as "test".
        names: Each image's file name or position.
        outcomes: Each image's label and answer, as numbers into the run's `class_names`.
        probability_chunks: Gives the rows of `probabilities`, some at a time.
        take: Indices [n] to those images, uint8 [n, S, S, 3].
    """

    split: str
    names: list[str] = dataclasses.field(repr=False)
    outcomes: metrics.Outcomes = dataclasses.field(repr=False)
    probability_chunks: Callable[[], Iterable[np.ndarray]] = dataclasses.field(repr=False)
    take: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, split: str, images: Split, probabilities: np.ndarray) -> "Evaluation":
        """From probabilities [N, C] that are at hand."""
        parts = [metrics.Outcomes.of(probabilities, images.labels)]
        outcomes = metrics.Outcomes.join(parts, family_numbers(images.origins, images.groups))
        return cls(split, images.names(), outcomes, lambda: [probabilities], images.take)

    @functools.cached_property
    def scores(self) -> dict[str, float]:
        return self.outcomes.scores()

    @functools.cached_property
    def intervals(self) -> dict[str, metrics.Interval]:
        """The 95% interval of each of `scores` but the count."""
        return self.outcomes.intervals()

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """float32 [N, C]. A large matrix was not kept, so it is predicted again."""
        return np.concatenate(list(self.probability_chunks()))

    @property
    def labels(self) -> np.ndarray:
        return self.outcomes.labels

    @property
    def predicted(self) -> np.ndarray:
        return self.outcomes.predicted

    @property
    def confidence(self) -> np.ndarray:
        return self.outcomes.confidence

    @property
    def true_probability(self) -> np.ndarray:
        return self.outcomes.true_probability


def evaluate(
    run: Run, data: Any = None, split: str | None = None, *, skip_unreadable: bool = False
) -> Evaluation:
    """Score a run on its own data, another source, or `(images, labels)`.

    `split` is by default the test split, if there is one. On the validation split, each image of
    a k-fold run is scored by the fold that held it out.
    """
    images = _images(run, data, split, skip_unreadable)
    return _evaluate(images.name, _share_out(run, images.splits, images.scorers))


def evaluate_split(run: Run, name: str, split: Split) -> Evaluation:
    """Score images that are at hand, decoded by the run's one rule and labelled in its classes."""
    (decoding,) = run.decodings
    return _evaluate(name, [_Share(run, np.arange(len(split)), {decoding: split})])


def _images(run: Run, data: Any, split: str | None, skip: bool) -> HeldOut:
    folders = run.member_folders
    if len(folders) == len(run.members):
        return held_out(folders, run.classes, data, split, skip_unreadable=skip)
    if folders:
        raise UserError("An ONNX file cannot be scored with run folders. Name one kind only.")
    if data is None:
        raise UserError("An ONNX file has no data of its own. Give labelled images with --data.")
    files: list[Any] = [member.backend for member in run.members]

    def trained_on(pictures: np.ndarray) -> np.ndarray:
        return np.any([file.trained_on(pictures) for file in files], axis=0)

    rules = [file.decoding for file in files]
    return labelled(rules, run.classes, data, split, trained_on=trained_on, skip_unreadable=skip)


def _share_out(run: Run, splits: Mapping[Decoding, Split], scorers: np.ndarray) -> list[_Share]:
    """Group the images by who may score them, given as bool [members, N]."""
    teams, team_of_image = np.unique(scorers, axis=1, return_inverse=True)
    shares = []
    for number, team in enumerate(teams.T):
        places = np.flatnonzero(team_of_image.ravel() == number)
        part = dataclasses.replace(run, members=tuple(itertools.compress(run.members, team)))
        shares.append(_Share(part, places, {r: splits[r].subset(places) for r in part.decodings}))
    return shares


def _evaluate(name: str, shares: Sequence[_Share]) -> Evaluation:
    count, classes = sum(len(share.places) for share in shares), len(shares[0].run.classes)
    order = np.concatenate([share.places for share in shares]).argsort()
    ids, labels, origins, groups = (
        np.concatenate([getattr(share.images, column) for share in shares])[order]
        for column in ("ids", "labels", "origins", "groups")
    )

    def predict() -> Iterator[np.ndarray]:
        return metered(_predict(shares, count), count)

    outcomes, kept, done = [], [], 0
    for chunk in predict():
        outcomes.append(metrics.Outcomes.of(chunk, labels[done : done + len(chunk)]))
        done += len(chunk)
        if count * classes <= CHUNK_OUTPUTS:
            kept.append(chunk)
    return Evaluation(
        name,
        list(map(str, ids.tolist())),
        metrics.Outcomes.join(outcomes, family_numbers(origins, groups)),
        (lambda: kept) if kept else predict,
        functools.partial(_take, shares),
    )


def _predict(shares: Sequence[_Share], count: int) -> Iterator[np.ndarray]:
    """Rows of probabilities in the source's order, in which the folds' images alternate."""
    size = min(share.run.chunk_size for share in shares) * min(len(shares), MOST_CHUNKS_AT_ONCE)
    for places in chunks(count, size):
        chunk = np.empty((len(places), len(shares[0].run.classes)), np.float32)
        for share in shares:
            own, indices = share.among(places)
            if len(indices):
                pixels = {rule: split.take(indices) for rule, split in share.decoded.items()}
                chunk[own] = share.run.predict_decoded(pixels)
        yield chunk


def _take(shares: Sequence[_Share], places: np.ndarray) -> np.ndarray:
    size = shares[0].images.image_size
    pictures = np.empty((len(places), size, size, 3), np.uint8)
    for share in shares:
        own, indices = share.among(np.asarray(places))
        pictures[own] = fit_images(share.images.take(indices), size)
    return pictures
