"""Judge each picture by a classifier that never saw it: is its label wrong, is it an outlier?

The classifier is linear discriminant analysis. It needs only each class's mean and one covariance,
so it has nothing to tune, and takes seconds where logistic regression would take minutes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

FOLDS = 10
LEAST_ODDS = 3  # of another class against the given one
LEAST_DEVIATIONS = 3.5  # the usual bound on a score scaled by the median absolute deviation
MOST_SHARE_OF_MEDIAN = 1 / 3
_SCORES_AT_ONCE = 2**22


class Verdicts(NamedTuple):
    """Arrays [N], out of fold. A picture with no other of its class has a `given` of NaN."""

    predicted: np.ndarray
    confidence: np.ndarray  # the probability of `predicted`
    given: np.ndarray  # the probability of the picture's label
    likeness: np.ndarray  # the cosine to the nearest class's mean; NaN with nothing to compare

    def wrong_labels(self) -> np.ndarray:
        return self.confidence > LEAST_ODDS * self.given

    def outliers(self) -> np.ndarray:
        """Unusually unlike every class. Varied photos spread so widely that none is unusual by
        its deviation, so there a small share of the median counts too."""
        if np.isnan(self.likeness).all():
            return np.zeros(len(self.likeness), bool)
        median = np.nanmedian(self.likeness)
        deviation = 1.4826 * np.nanmedian(abs(self.likeness - median))
        bound = max(median - LEAST_DEVIATIONS * deviation, MOST_SHARE_OF_MEDIAN * median)
        return self.likeness < bound - 1e-6


class _Classifier(NamedTuple):
    classes: np.ndarray  # [K], sorted: those that it has seen
    means: np.ndarray  # [K, F]
    weights: np.ndarray  # [F, K]

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> "_Classifier":
        classes, members, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        width = features.shape[1]
        means = np.zeros((len(classes), width), np.float32)
        np.add.at(means, members, features)
        means /= sizes[:, None]
        residuals = features - means[members]
        scatter = (residuals.T @ residuals).astype(np.float64)
        # As if F more pictures varied alike in all directions, which matters when there are few.
        prior = np.eye(width) * (np.trace(scatter) / len(labels) + 1e-6)
        covariance = (scatter + prior) / (len(labels) + width)
        return cls(classes, means, np.linalg.solve(covariance, means.T).astype(np.float32))

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights - (self.means * self.weights.T).sum(1) / 2


def judge(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Verdicts:
    """From features [N, F] and labels [N]. Pictures of one group [N], which are copies, share a
    fold, so that none vouches for another, and only the first is learnt from."""
    features = _unit(features)
    verdicts = Verdicts(labels.copy(), *np.full((3, len(labels)), np.nan))
    folds = list(_folds(features, labels, groups))
    temperature = _temperature(folds, features, labels)
    for classifier, held_out in folds:
        step = max(_SCORES_AT_ONCE // len(classifier.classes), 1)
        for rows in np.split(held_out, range(step, len(held_out), step)):
            probabilities = softmax(classifier.logits(features[rows]) / temperature, axis=1)
            verdicts.predicted[rows] = classifier.classes[probabilities.argmax(1)]
            verdicts.confidence[rows] = probabilities.max(1)
            known, columns = np.nonzero(labels[rows, None] == classifier.classes)
            verdicts.given[rows[known]] = probabilities[known, columns]
            verdicts.likeness[rows] = (features[rows] @ _unit(classifier.means).T).max(1)
    return verdicts


def _folds(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> Iterator[tuple[_Classifier, np.ndarray]]:
    """Each fold's classifier, and the positions that it was not fitted on."""
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.RandomState(0).permutation(len(firsts))
    folds = np.lexsort((shuffled, labels[firsts])).argsort() % FOLDS
    for fold in np.unique(folds) if len(firsts) > 1 else ():
        rest = firsts[folds != fold]
        yield _Classifier.fit(features[rest], labels[rest]), np.flatnonzero(folds[members] == fold)


def _temperature(
    folds: list[tuple[_Classifier, np.ndarray]], features: np.ndarray, labels: np.ndarray
) -> float:
    """This classifier is far too sure of itself until its logits are divided by this."""
    samples = []
    for classifier, held_out in folds:
        most = max(_SCORES_AT_ONCE // FOLDS // len(classifier.classes), 1)
        rows = held_out[:: -(-len(held_out) // most)]
        samples.append(
            (classifier.logits(features[rows]), labels[rows, None] == classifier.classes)
        )

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return -sum(log_softmax(logits * scale, axis=1)[given].sum() for logits, given in samples)

    return float(np.exp(minimize_scalar(loss, bounds=(0, 20), options={"xatol": 0.01}).x))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
