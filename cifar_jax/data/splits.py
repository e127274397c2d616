"""Stratified hold-outs, folds and limits that keep families whole. None depends on a run's seed."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from cifar_jax.data.dataset import NEGATIVE, Dataset, Split
from cifar_jax.data.families import NO_PICTURES, family_numbers, pictures_in, relatives, without
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

SMALLEST_SHRUNK_VALIDATION = 500


def split_dataset(
    dataset: Dataset,
    *,
    validation: float,
    limit: int = 0,
    folds: int = 0,
    fold: int = 0,
    seen: np.ndarray = NO_PICTURES,
) -> Dataset:
    """Decide which images train and which validate, so that no held-out picture is trained on.

    Args:
        dataset: As loaded.
        validation: The fraction to hold out, unless the source has its own validation split.
            0 trains on everything, that split included.
        limit: How many training images to keep after the hold-out; 0 keeps all.
        folds: If not 0, validate on one of this many parts of the training split instead.
        fold: Which part, from 0.
        seen: Hashes of the pictures that the first weights were trained on. None is held out.
    """
    train, val, test = dataset.train, dataset.val, dataset.test
    if train is None:
        raise UserError("The data has no training images. Point data.source at a set that has.")
    if len(dataset.class_names) < 2:
        raise UserError(
            f"The data has only the class {dataset.class_names[0]!r}. Training needs at least two."
        )
    if val and not folds and validation == 0:
        train = train.join(val)
    if folds or validation == 0:
        val = None

    # Format 1 divided images by their position alone, and its runs keep their division.
    by_position = dataset.decoding.is_format_1
    if not by_position:
        seen = relatives(seen, dataset.splits.values())
        val, test = unseen(val, "validation", seen), unseen(test, "test", seen)
        train = apart(train, "training", relatives(pictures_in(val, test), dataset.splits.values()))

    held_out = val is None and bool(folds or validation)
    if held_out:
        labelled = train.subset(train.labels != NEGATIVE)  # A negative has no right answer.
        families = _Families.of(labelled, by_position)
        free = by_position | ~np.isin(labelled.origins[families.leaders], seen)
        held = (
            _fold(families, free, folds, fold) if folds else _hold_out(families, free, validation)
        )
        val = labelled.subset(held) or None
        train = train.subset(~np.isin(train.rows, labelled.rows[held]))
        if not by_position:  # A negative may be a masked copy of what is now held out.
            train = apart(train, "training", relatives(pictures_in(val), dataset.splits.values()))
        _note_few_free(free, val)

    if 0 < limit < len(train):
        if held_out and val:
            in_proportion = round(len(val) * limit / len(train))
            val = _shrink(val, max(in_proportion, SMALLEST_SHRUNK_VALIDATION), by_position)
        train = train.subset(stratified_sample(train.labels, limit))
    return dataclasses.replace(dataset, train=train, val=val, test=test).fit_range()


def unseen(split: Split | None, name: str, trained: np.ndarray) -> Split | None:
    """What may be scored of a held-out split, once the weights have trained on `trained`."""
    left = without(split, trained)
    if split and left is None:
        logger.warning("The weights have trained on every %s image, so none is scored.", name)
    elif split and left and len(left) < len(split):
        message = "Leaving out %s of %s %s images, which the weights have trained on."
        logger.warning(message, f"{len(split) - len(left):,}", f"{len(split):,}", name)
    return left


def apart(split: Split, name: str, held_out: np.ndarray) -> Split:
    """What may be trained on, once the pictures `held_out` are kept for scoring."""
    left = without(split, held_out)
    if left is None:
        raise UserError(
            f"Every {name} image is a copy of a held-out one, or in its group. Add other images."
        )
    if len(left) < len(split):
        message = "Leaving out %s of %s %s images: copies of held-out ones, or in their groups."
        logger.warning(message, f"{len(split) - len(left):,}", f"{len(split):,}", name)
    return left


def stratified_sample(
    labels: np.ndarray, count: int, *, spare: int = 0, free: np.ndarray | bool = True
) -> np.ndarray:
    """A bool [N] mask of up to `count` images, with each class in proportion.

    Every class is represented if `count` allows, and `spare` images of each are never taken.
    A class fills its share from those that are `free`, as far as they go.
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
    taken_last = np.broadcast_to(np.logical_not(free), labels.shape)
    rank_in_class = _places(labels, taken_last) - (sizes.cumsum() - sizes)[classes]
    return (rank_in_class < shares[classes]) & free


class _Families(NamedTuple):
    """A split's F families. Each is led by its image of the rarest class, and counts as that."""

    image_labels: np.ndarray  # [N]
    leaders: np.ndarray  # [F], positions in the split, ascending
    of_image: np.ndarray  # [N], into `leaders`

    @classmethod
    def of(cls, split: Split, by_position: bool) -> "_Families":
        positions = np.arange(len(split))
        family = positions if by_position else family_numbers(split.origins, split.groups)
        rarest_first = np.argsort(np.bincount(split.labels)[split.labels], kind="stable")
        first = np.unique(family[rarest_first], return_index=True)[1]
        leader = rarest_first[first][np.unique(family, return_inverse=True)[1]]
        return cls(split.labels, *np.unique(leader, return_inverse=True))

    @property
    def labels(self) -> np.ndarray:
        return self.image_labels[self.leaders]

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.of_image)


def _places(labels: np.ndarray, precedence: np.ndarray) -> np.ndarray:
    """Each one's place in a line that is sorted by class, then by `precedence`, then at random."""
    # Unlike Generator, RandomState promises the same numbers in every NumPy release.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    return np.lexsort((shuffled, precedence, labels)).argsort()


def _hold_out(families: _Families, free: np.ndarray, fraction: float) -> np.ndarray:
    """bool [N], from the families that are `free` [F]."""
    labels, held = families.image_labels, np.zeros(len(free), bool)
    if len(free):
        # A family that dwarfs the others would leave too little to train on.
        fits = families.sizes <= max(len(labels) * fraction, 2 * np.median(families.sizes))
        count = max(1, round(len(free) * fraction))
        held = stratified_sample(families.labels, count, spare=1, free=free & fits)
    for label in np.setdiff1d(labels, labels[~held[families.of_image]]):
        held[families.of_image[labels == label][0]] = False  # Every class keeps a training image.
    if not held.any() and free.all():
        raise UserError(
            "No class has a second picture, or group, to hold out for validation. "
            "Add images, or set data.validation=0."
        )
    return held[families.of_image]


def _fold(families: _Families, free: np.ndarray, folds: int, fold: int) -> np.ndarray:
    """bool [N]. The `free` families are dealt out in turn, the largest of each class first."""
    if not 2 <= folds <= len(free):
        raise UserError(
            f"data.folds is {folds}. Use from 2 to the number of different pictures, or groups, "
            f"which is {len(free)}."
        )
    if not 0 <= fold < folds:
        raise UserError(f"data.fold is {fold}. With {folds} folds, use 0 to {folds - 1}.")
    held = np.zeros(len(free), bool)
    held[free] = _places(families.labels[free], -families.sizes[free]) % folds == fold
    return held[families.of_image]


def _shrink(val: Split, count: int, by_position: bool) -> Split:
    if count >= len(val):
        return val
    families = _Families.of(val, by_position)
    kept = stratified_sample(families.labels, max(1, len(families.leaders) * count // len(val)))
    return val.subset(kept[families.of_image])


def _note_few_free(free: np.ndarray, val: Split | None) -> None:
    if val is None:
        logger.warning(
            "init_from has trained on every picture that could be held out, so this run has no "
            "validation score. Add new images to get one."
        )
    elif not free.all():
        logger.info("Holding out only pictures that init_from has not trained on.")
