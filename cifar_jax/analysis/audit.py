"""What may be wrong with a labelled set: its labels, copies, outliers and unreadable files."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cifar_jax.analysis.copies import find_copies
from cifar_jax.analysis.suspects import judge
from cifar_jax.data import Dataset, Split
from cifar_jax.data.dataset import NEGATIVE

logger = logging.getLogger(__name__)


class Picture(NamedTuple):
    path: str
    label: str = ""
    split: str = ""
    place: int = -1  # in `Audit.images`


class Finding(NamedTuple):
    picture: Picture
    score: float  # from 0 to 1; the higher, the surer
    suggestion: str = ""  # the likelier class, or the twin's path
    twin: Picture = Picture("")
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Audit:
    images: Split  # every readable picture, of all splits
    findings: dict[str, list[Finding]]  # by kind, the surest first
    agreement: float | None  # the share of labels that the classifier gives too, out of fold
    unchecked: list[str]  # classes of one picture, whose label nothing can confirm


def audit(dataset: Dataset, features_of: Callable[[Split], np.ndarray]) -> Audit:
    """`features_of` gives a frozen backbone's features [N, F] of some images."""
    images, pictures = _pictures(dataset)
    logger.info("Finding the features of %s pictures; later audits reuse them.", f"{len(images):,}")
    features = features_of(images)
    logger.info("Comparing them.")
    copies = find_copies(images)
    verdicts = judge(features, images.labels, copies.group)
    names, checked = dataset.class_names, ~np.isnan(verdicts.given)

    def surest_first(found: np.ndarray, scores: np.ndarray) -> list[tuple[int, float]]:
        places = np.flatnonzero(found)[np.argsort(-scores[found], kind="stable")]
        return list(zip(places.tolist(), scores[places].clip(0, 1).tolist(), strict=True))

    or_none = (*names, "")  # the label -1
    findings = {
        "label": [
            Finding(pictures[i], score, names[verdicts.predicted[i]])
            for i, score in surest_first(verdicts.wrong_labels(), 1 - verdicts.given)
        ],
        "duplicate": [
            Finding(pictures[i], score, (twin := pictures[copies.twin[i]]).path, twin)
            for i, score in surest_first(copies.twin >= 0, copies.similarity)
        ],
        "outlier": [
            Finding(pictures[i], score)
            for i, score in surest_first(verdicts.outliers(), 1 - verdicts.likeness)
        ],
        "unreadable": [
            Finding(Picture(file.name, or_none[file.label], file.split), 1.0, note=file.message)
            for file in dataset.unreadable
        ],
    }
    agrees = (verdicts.predicted == images.labels)[checked]
    unchecked = [names[label] for label in np.unique(images.labels[~checked])]
    return Audit(images, findings, float(agrees.mean()) if len(agrees) else None, unchecked)


def _pictures(dataset: Dataset) -> tuple[Split, list[Picture]]:
    """All labelled images. Of two copies the later is listed, so held-out images come first, and
    x.jpg comes before "x (1).jpg"."""
    splits = {}
    for name, split in reversed(dataset.splits.items()):
        order = np.argsort([len(path.rpartition("/")[2]) for path in split.names()], kind="stable")
        splits[name] = split.subset(order[split.labels[order] != NEGATIVE])
    pictures: list[Picture] = []
    for name, split in splits.items():
        for path, label in zip(split.names(), split.labels, strict=True):
            path = f"{name}/{path}" if path.isdecimal() else path  # an array's row has no name
            pictures.append(Picture(path, dataset.class_names[label], name, len(pictures)))
    return functools.reduce(Split.join, splits.values()), pictures
