"""Stratified hold-outs, folds and limits. None depends on a run's seed."""

import dataclasses

import numpy as np

from cifar_jax.data.dataset import NEGATIVE, Dataset, Split
from cifar_jax.errors import UserError

SMALLEST_SHRUNK_VALIDATION = 500


def split_dataset(
    dataset: Dataset, *, validation: float, limit: int = 0, folds: int = 0, fold: int = 0
) -> Dataset:
    """Decide which images train and which validate. The test split is left alone.

    Args:
        dataset: As loaded.
        validation: The fraction to hold out, unless the source has its own validation split.
            0 trains on everything, that split included.
        limit: How many training images to keep after the hold-out; 0 keeps all.
        folds: If not 0, validate on one of this many parts of the training split instead.
        fold: Which part, from 0.
    """
    train, val = dataset.train, dataset.val
    if train is None:
        raise UserError("The data has no training images. Point data.source at a set that has.")

    if len(dataset.class_names) < 2:
        raise UserError(
            f"The data has only the class {dataset.class_names[0]!r}. Training needs at least two."
        )

    held_out = bool(folds) or (validation > 0 and val is None)
    if held_out:
        held = _fold(train.labels, folds, fold) if folds else _hold_out(train.labels, validation)
        train, val = train.subset(~held), train.subset(held)
    elif validation == 0 and val is not None:
        train, val = train.join(val), None

    if 0 < limit < len(train):
        if held_out and val is not None:
            in_proportion = round(len(val) * limit / len(train))
            val = _shrink(val, max(in_proportion, SMALLEST_SHRUNK_VALIDATION))
        train = _shrink(train, limit)
    return dataclasses.replace(dataset, train=train, val=val)


def stratified_sample(labels: np.ndarray, count: int, *, spare: int = 0) -> np.ndarray:
    """A bool [N] mask of up to `count` images, with each class in proportion.

    Every class is represented if `count` allows, and `spare` images of each are never taken.
    """
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    quota = sizes * count / len(labels)
    most = sizes - spare
    count = min(count, most.sum())
    least = np.minimum(most, 1 if count >= np.count_nonzero(most) else 0)
    shares = np.clip(quota.astype(int), least, most)
    while shares.sum() < count:
        shares[np.where(shares < most, quota - shares, -np.inf).argmax()] += 1
    while shares.sum() > count:
        shares[np.where(shares > least, quota - shares, np.inf).argmin()] -= 1
    rank_in_class = _places(labels) - (sizes.cumsum() - sizes)[classes]
    return rank_in_class < shares[classes]


def _places(labels: np.ndarray) -> np.ndarray:
    """Each image's place in a line that is sorted by class and shuffled within each class."""
    # Unlike Generator, RandomState promises the same numbers in every NumPy release.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    return np.lexsort((shuffled, labels)).argsort()


def _hold_out(labels: np.ndarray, fraction: float) -> np.ndarray:
    labelled = labels != NEGATIVE  # A negative has no right answer to validate against.
    held = np.zeros(len(labels), bool)
    if labelled.any():
        count = max(1, round(labelled.sum() * fraction))
        held[labelled] = stratified_sample(labels[labelled], count, spare=1)
    if not held.any():
        raise UserError(
            "No class has a second image to hold out for validation. "
            "Add images, or set data.validation=0."
        )
    return held


def _fold(labels: np.ndarray, folds: int, fold: int) -> np.ndarray:
    labelled = labels != NEGATIVE
    if not 2 <= folds <= labelled.sum():
        raise UserError(
            f"data.folds is {folds}. Use from 2 to the number of images, {labelled.sum()}."
        )
    if not 0 <= fold < folds:
        raise UserError(f"data.fold is {fold}. With {folds} folds, use 0 to {folds - 1}.")
    held = np.zeros(len(labels), bool)
    held[labelled] = _places(labels[labelled]) % folds == fold
    return held


def _shrink(split: Split, count: int) -> Split:
    return split.subset(stratified_sample(split.labels, count)) if count < len(split) else split
