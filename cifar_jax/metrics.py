"""The scores that every log, summary and report shows. Importing this file does not import JAX."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Z_95 = 1.96  # standard errors on each side of a 95% interval
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)

Interval = tuple[float, float]


class Sums(NamedTuple):
    """Totals over examples. They add up over batches, devices and hosts, and are divided once."""

    count: Any = 0.0  # type: ignore[assignment]
    loss: Any = 0.0
    correct: Any = 0.0
    top5_correct: Any = 0.0

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(own + more for own, more in zip(self, other, strict=True)))


def rank(scores: Any, labels: Any) -> Any:
    """How many classes precede the true one: int [N], from NumPy or JAX scores [N, C].

    A tie goes to the lower class, as in argmax.
    """
    true = scores[np.arange(len(labels)), labels][:, None]
    earlier = np.arange(scores.shape[-1]) < labels[:, None]
    return ((scores > true) | ((scores == true) & earlier)).sum(-1)


def sums(ranks: Any, losses: Any, weights: Any) -> Sums:
    """Totals of NumPy or JAX arrays [N]. Padding has the weight 0, and does not count."""
    return Sums(
        count=weights.sum(),
        loss=(weights * losses).sum(),
        correct=(weights * (ranks < 1)).sum(),
        top5_correct=(weights * (ranks < 5)).sum(),
    )


def means(totals: Sums) -> dict[str, float]:
    count, loss, correct, top5_correct = map(float, totals)
    return {
        "loss": loss / count,
        "accuracy": correct / count,
        "top5_accuracy": top5_correct / count,
    }


class Outcomes(NamedTuple):
    """The few numbers about each image, all [N], that every score follows from."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray  # the probability of the predicted class
    true_probability: np.ndarray
    ranks: np.ndarray
    families: np.ndarray  # equal for copies of a picture, and within a group such as a patient

    @classmethod
    def of(cls, probabilities: np.ndarray, labels: np.ndarray) -> "Outcomes":
        """From probabilities [N, C] and labels [N], of unrelated images."""
        true = probabilities[np.arange(len(labels)), labels]
        ranks = rank(probabilities, labels)
        predicted, confidence = probabilities.argmax(-1), probabilities.max(-1)
        return cls(labels, predicted, confidence, true, ranks, np.arange(len(labels)))

    @classmethod
    def join(cls, parts: Sequence["Outcomes"], families: np.ndarray) -> "Outcomes":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))._replace(families=families)

    @property
    def correct(self) -> np.ndarray:
        return self.ranks == 0

    @property
    def losses(self) -> np.ndarray:
        """Cross-entropy, kept finite where the probability has rounded to 0."""
        return -np.log(np.maximum(self.true_probability, np.finfo(np.float32).tiny), dtype=float)

    def sums(self) -> Sums:
        return sums(self.ranks, self.losses, np.ones(len(self.labels)))

    def scores(self) -> dict[str, float]:
        """What `evaluate` prints. Classes with no image do not count toward the mean recall."""
        hits, sizes = self._by_class()
        return {
            "count": len(self.labels),
            **means(self.sums()),
            "mean_class_recall": float((hits / sizes).mean()),
            "calibration_error": float(self._calibration_gaps().mean()),
        }

    def intervals(self) -> dict[str, Interval]:
        """A 95% interval for each score. Images of one family are taken to succeed together."""
        related = np.unique(self.families, return_counts=True)[1]
        worth = len(self.labels) / np.square(related).sum()  # of an image, in independent ones
        totals = Sums(*(worth * total for total in self.sums()))
        hits, sizes = (worth * counts for counts in self._by_class())
        # Each class gets a share of Agresti and Coull's imagined hits and misses, so that classes
        # without a mistake still add uncertainty.
        imagined = Z_95**2 / len(sizes)
        shares = (hits + imagined / 2) / (sizes + imagined)
        error = np.sqrt((shares * (1 - shares) / (sizes + imagined)).sum()) / len(sizes)
        recall, low, high = (hits / sizes).mean(), *_around(shares.mean(), error, most=1)
        return {
            "loss": _mean_interval(self.losses, totals.count, most=np.inf),
            "accuracy": proportion_interval(totals.correct, totals.count),
            "top5_accuracy": proportion_interval(totals.top5_correct, totals.count),
            "mean_class_recall": (float(min(low, recall)), float(max(high, recall))),
            "calibration_error": _mean_interval(self._calibration_gaps(), totals.count, most=1),
        }

    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        hits, sizes = np.bincount(self.labels, weights=self.correct), np.bincount(self.labels)
        return hits[sizes > 0], sizes[sizes > 0]

    def _calibration_gaps(self) -> np.ndarray:
        """[N], whose mean is the expected calibration error: |confidence - accuracy| over bins."""
        bins, gaps = _bin(self.confidence), self.confidence.astype(float) - self.correct
        return gaps * np.sign(np.bincount(bins, weights=gaps))[bins]


def proportion_interval(hits: float, count: float) -> Interval:
    """Wilson's 95% interval, which holds for few images and near 0 and 1."""
    centre = (hits + Z_95**2 / 2) / (count + Z_95**2)
    error = np.sqrt(hits * (count - hits) / count + Z_95**2 / 4) / (count + Z_95**2)
    low, high = _around(centre, error, most=1)
    return min(low, float(hits / count)), max(high, float(hits / count))  # despite rounding


class Reliability(NamedTuple):
    """For each bin of confidence that holds images: their number, and their two means."""

    count: np.ndarray  # type: ignore[assignment]
    confidence: np.ndarray
    accuracy: np.ndarray


def reliability(confidence: np.ndarray, correct: np.ndarray, bins: int = 10) -> Reliability:
    """From each image's top probability [N], and whether that class was right, bool [N]."""
    _, places, count = np.unique(_bin(confidence, bins), return_inverse=True, return_counts=True)
    return Reliability(
        count, np.bincount(places, confidence) / count, np.bincount(places, correct) / count
    )


class Threshold(NamedTuple):
    threshold: float
    coverage: float  # the share of images whose top probability reaches the threshold
    accuracy: float | None  # on those images, if there are any


def threshold_table(
    confidence: np.ndarray, correct: np.ndarray, thresholds: Sequence[float] = THRESHOLDS
) -> list[Threshold]:
    """What is gained by answering only when sure. The arguments are those of `reliability`."""
    kept = {threshold: correct[confidence >= threshold] for threshold in thresholds}
    return [
        Threshold(threshold, len(hits) / len(correct), float(hits.mean()) if len(hits) else None)
        for threshold, hits in kept.items()
    ]


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Counts [true class, predicted class]."""
    cells = labels.astype(np.int64) * num_classes + predicted
    return np.bincount(cells, minlength=num_classes**2).reshape(num_classes, num_classes)


def _bin(confidence: np.ndarray, bins: int = 10) -> np.ndarray:
    return np.minimum(np.nan_to_num(confidence) * bins, bins - 1).astype(int)


def _mean_interval(values: np.ndarray, count: float, most: float) -> Interval:
    return _around(values.mean(), values.std() / np.sqrt(max(count - 1, 1)), most)


def _around(centre: float, standard_error: float, most: float) -> Interval:
    reach = Z_95 * standard_error
    return float(max(centre - reach, 0)), float(min(centre + reach, most))
