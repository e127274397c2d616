"""Results class by class: confusion matrices, precision and recall."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from cifar_jax.metrics import confusion_matrix
from cifar_jax.reports.drawing import class_labels, figure_bytes, styled

MOST_DRAWN_CLASSES = 120
MOST_CLASSES_WITH_NUMBERS = 20
MOST_PAIRS = 10


class ClassScore(NamedTuple):
    number: int
    images: int
    recall: float | None  # None if no image is of this class
    precision: float | None  # None if no image was predicted to be


class Pair(NamedTuple):
    true: int
    predicted: int
    images: int
    share: float  # of the true class's images


def class_scores(labels: np.ndarray, predicted: np.ndarray, count: int) -> list[ClassScore]:
    """Every class, from the lowest recall up; those without images come last."""
    images, claimed = (np.bincount(x, minlength=count).tolist() for x in (labels, predicted))
    hits = np.bincount(labels[labels == predicted], minlength=count).tolist()
    scores = [
        ClassScore(number, size, hit / size if size else None, hit / claims if claims else None)
        for number, (size, claims, hit) in enumerate(zip(images, claimed, hits, strict=True))
    ]
    return sorted(scores, key=lambda score: np.inf if score.recall is None else score.recall)


def drawn_classes(scores: Sequence[ClassScore]) -> np.ndarray:
    """The numbers of all classes or, if a figure could not name so many, of the weakest."""
    return np.sort([score.number for score in scores[:MOST_DRAWN_CLASSES]])


def commonest_confusions(labels: np.ndarray, predicted: np.ndarray) -> list[Pair]:
    wrong = np.stack([labels, predicted], -1)[labels != predicted]
    pairs, counts = np.unique(wrong, axis=0, return_counts=True)
    sizes = np.bincount(labels)
    return [
        Pair(pairs[i, 0], pairs[i, 1], counts[i], counts[i] / sizes[pairs[i, 0]])
        for i in np.argsort(-counts, kind="stable")[:MOST_PAIRS]
    ]


def confusion_shares(labels: np.ndarray, predicted: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """[true, predicted] for the `drawn` classes, as shares of all the true class's images."""
    place = np.full(max(labels.max(), predicted.max(), drawn.max()) + 1, len(drawn))
    place[drawn] = np.arange(len(drawn))
    counts = confusion_matrix(place[labels], place[predicted], len(drawn) + 1)[:-1]
    return counts[:, :-1] / np.maximum(counts.sum(1, keepdims=True), 1)


def confusion_png(
    labels: np.ndarray, predicted: np.ndarray, drawn: np.ndarray, names: Sequence[str], title: str
) -> bytes:
    short = class_labels(names)
    shares = confusion_shares(labels, predicted, drawn)
    return draw_confusion(shares, [short[number] for number in drawn], title)


@styled()
def draw_confusion(shares: np.ndarray, names: Sequence[str], title: str) -> bytes:
    count = len(names)
    side = float(np.clip(0.3 * count, 2.4, 10.5))  # inches
    font = min(9, 0.88 * 72 * side / count)
    figure = Figure((side, side))
    axes = figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[])
    axes.spines[:].set_visible(True)
    # The root makes errors of a few percent visible beside a diagonal of ninety.
    axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    axes.set_title(title, pad=20)
    axes.annotate(
        "% of each true class (row) by prediction (column)",
        (0, 1),
        (0, 6),
        xycoords="axes fraction",
        textcoords="offset points",
        size=8,
        color="#555555",
    )
    # Plain text, since hundreds of ticks take seconds to lay out.
    edge = 0.06 * count / side
    turn = 0 if max(map(len, names)) <= 2 and count <= MOST_CLASSES_WITH_NUMBERS else 90
    for place, name in enumerate(names):
        axes.text(-0.5 - edge, place, name, size=font, ha="right", va="center")
        axes.text(place, count - 0.5 + edge, name, size=font, ha="center", va="top", rotation=turn)
    if count <= MOST_CLASSES_WITH_NUMBERS:
        for row, column in np.argwhere(shares > 0):
            share = shares[row, column]
            text = f"{100 * share:.0f}" if share > 0.005 else "·"
            ink = "white" if share > 0.36 else "black"
            axes.text(column, row, text, size=8, ha="center", va="center", c=ink, in_layout=False)
    else:
        lines = np.arange(4.5, count - 1, 5)  # to lead the eye from a cell to its names
        axes.hlines(lines, -0.5, count - 0.5, color="#c8c8c8", lw=0.4)
        axes.vlines(lines, -0.5, count - 0.5, color="#c8c8c8", lw=0.4)
        scale = axes.inset_axes((1.015, 0.7, 0.015, 0.3))
        figure.colorbar(
            axes.images[0], scale, ticks=[0, 0.05, 0.25, 0.5, 1], format="{x:.0%}"
        ).outline.set_visible(False)
    return figure_bytes(figure, fit=True)
