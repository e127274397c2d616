"""The sections on how one split was answered: confusions, mistakes, classes and reliability."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar_jax import metrics
from cifar_jax.files import atomic
from cifar_jax.inference.evaluation import Evaluation
from cifar_jax.reports import classes
from cifar_jax.reports.document import Document
from cifar_jax.reports.reliability import draw_reliability
from cifar_jax.reports.tiles import strip_png
from cifar_jax.runs.folder import RunFolder

SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test", "unseen": "unseen"}
MOST_MISTAKES = 21


class Scored(NamedTuple):
    """All that these sections need. A run keeps it, to report without its data."""

    split: str
    outcomes: metrics.Outcomes
    worst: np.ndarray  # int [M]: the places of the most confident mistakes
    names: np.ndarray  # str [M]
    pixels: np.ndarray  # uint8 [M, S, S, 3]

    @classmethod
    def of(cls, evaluation: Evaluation) -> "Scored":
        worst = worst_mistakes(evaluation.outcomes)[:MOST_MISTAKES]
        names = np.array([evaluation.names[place] for place in worst], str)
        return cls(evaluation.split, evaluation.outcomes, worst, names, evaluation.take(worst))

    def keep(self, folder: RunFolder) -> None:
        arrays: dict[str, Any] = {**self._asdict(), **self.outcomes._asdict()}
        del arrays["outcomes"]
        with atomic(_path(folder)) as draft:
            np.savez(draft, summary=json.dumps(folder.summary()), **arrays)

    @classmethod
    def kept(cls, folder: RunFolder) -> "Scored | None":
        """What `keep` saved, unless the run has trained further since."""
        try:
            with _path(folder).open("rb") as file, np.load(file) as saved:
                if not folder.summary() or saved["summary"] != json.dumps(folder.summary()):
                    return None
                outcomes = metrics.Outcomes(*(saved[name] for name in metrics.Outcomes._fields))
                mistakes = (saved[name] for name in ("worst", "names", "pixels"))
                return cls(str(saved["split"]), outcomes, *mistakes)
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None


def worst_mistakes(outcomes: metrics.Outcomes) -> np.ndarray:
    """The places of wrong answers, the most confident first."""
    wrong = np.flatnonzero(~outcomes.correct)
    # The true class's probability orders those whose confidence rounds to 1.
    return wrong[np.lexsort((outcomes.true_probability[wrong], -outcomes.confidence[wrong]))]


def sections(
    document: Document, scored: Scored, class_names: Sequence[str], *, out_of_fold: bool
) -> dict[str, Any]:
    """What answers.html shows."""
    outcomes, word = scored.outcomes, "out-of-fold" if out_of_fold else SPLIT_WORDS[scored.split]
    labels, predicted = outcomes.labels, outcomes.predicted
    scores = classes.class_scores(labels, predicted, len(class_names))
    drawn = classes.drawn_classes(scores)
    title = f"{word.capitalize()} images"
    confusion = classes.confusion_png(labels, predicted, drawn, class_names, title)
    bins = metrics.reliability(outcomes.confidence, outcomes.correct)
    return {
        "split": word,
        "scores": outcomes.scores(),
        "intervals": outcomes.intervals(),
        "confusion": document.add(f"confusion-{scored.split}", confusion),
        "drawn": len(drawn),
        "pairs": classes.commonest_confusions(labels, predicted),
        "classes": scores,
        "wrong": int((~outcomes.correct).sum()),
        "mistakes": captioned(document, "mistake", scored, scored.pixels[:, None]),
        "reliability": document.add(f"reliability-{scored.split}", draw_reliability(bins, title)),
        "thresholds": metrics.threshold_table(outcomes.confidence, outcomes.correct),
    }


def captioned(
    document: Document, kind: str, scored: Scored, strips: np.ndarray
) -> list[dict[str, Any]]:
    """The worst mistakes, each shown by a row of `strips`, uint8 [n, tiles, S, S, 3]."""
    return [
        {
            "image": document.add(f"{kind}-{rank + 1:02}", strip_png(strip)),
            "name": str(scored.names[rank]),
            "true": scored.outcomes.labels[place],
            "predicted": scored.outcomes.predicted[place],
            "probability": scored.outcomes.confidence[place],
        }
        for rank, (place, strip) in enumerate(zip(scored.worst, strips, strict=False))
    ]


def _path(folder: RunFolder) -> Path:
    return folder.path / "figures" / "answers.npz"
