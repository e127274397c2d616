"""What every source becomes: class names and up to three views of one array of pixels."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cifar_jax.data.decoding import Decoding
from cifar_jax.data.depth import DeepPixels, ValueRange
from cifar_jax.data.hashing import hash_images
from cifar_jax.data.images import Unreadable
from cifar_jax.errors import UserError

SPLITS = ("train", "val", "test")
NEGATIVE = -1  # The label of a training image that belongs to no class.
NO_GROUP = 0
COLUMNS = ("rows", "labels", "ids", "hashes", "origins", "groups")


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a pixel array, which may be memory-mapped. Only `take` reads pixels."""

    pixels: np.ndarray  # uint8 [M,S,S,3], shared by all the splits of a dataset
    rows: np.ndarray  # int64 [N], into `pixels`
    labels: np.ndarray  # int32 [N]
    ids: np.ndarray  # [N], file names, or positions within the source's split
    hashes: np.ndarray  # uint64 [N], of each image's pixels before resizing
    origins: np.ndarray  # uint64 [N], like `hashes`, but a masked copy has its original's
    groups: np.ndarray  # uint64 [N], a hash of the value in data.group_column, or NO_GROUP
    deep: DeepPixels | None = None  # stands in for the rows that have more than 8 bits

    @classmethod
    def from_arrays(cls, images: np.ndarray, labels: Sequence[int] | np.ndarray) -> "Split":
        """A view of uint8 [N,S,S,3] images that are already in memory."""
        rows, hashes = np.arange(len(images)), hash_images(images)
        groups = np.full_like(hashes, NO_GROUP)
        return cls(images, rows, np.asarray(labels, np.int32), rows, hashes, hashes, groups)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def image_size(self) -> int:
        return self.pixels.shape[1]

    def take(self, indices: np.ndarray) -> np.ndarray:
        """A fresh uint8 [n,S,S,3] array of the images at `indices`."""
        rows = self.rows[indices]
        images = self.pixels.take(rows, axis=0)
        if self.deep:
            self.deep.fill(images, rows)
        return images

    def subset(self, indices: np.ndarray) -> "Split":
        return dataclasses.replace(self, **{name: getattr(self, name)[indices] for name in COLUMNS})

    def join(self, other: "Split") -> "Split":
        """This split followed by another of the same dataset."""
        if other.pixels is not self.pixels:
            raise ValueError("Only splits of one dataset can be joined.")
        joined: dict = {key: np.append(getattr(self, key), getattr(other, key)) for key in COLUMNS}
        return dataclasses.replace(self, **joined)

    def names(self) -> list[str]:
        """Each image's file name or, where it has none, its position in the source."""
        return [str(name) for name in self.ids.tolist()]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """`fingerprint` covers the whole source's pixels, labels, groups and classes, and no path."""

    class_names: tuple[str, ...]
    train: Split | None
    val: Split | None
    test: Split | None
    fingerprint: str
    decoding: Decoding
    unreadable: tuple[Unreadable, ...] = ()  # the files that were skipped

    @property
    def splits(self) -> dict[str, Split]:
        """Those that have images, by name."""
        return {name: split for name in SPLITS if (split := getattr(self, name))}

    def with_range(self, value_range: ValueRange) -> "Dataset":
        """The same images, with those of more than 8 bits scaled from `value_range`."""
        splits: dict = {
            name: dataclasses.replace(split, deep=split.deep.with_range(value_range))
            for name, split in self.splits.items()
            if split.deep
        }
        decoding = dataclasses.replace(self.decoding, value_range=value_range)
        return dataclasses.replace(self, decoding=decoding, **splits)

    def fit_range(self) -> "Dataset":
        """The same images, under a value range that is fitted on the training split alone."""
        split = next(iter(self.splits.values()))  # the training split, if there is one
        return self.with_range(split.deep.fit(split.rows)) if split.deep else self


def match_classes(split: Split, its_names: Sequence[str], names: Sequence[str]) -> Split:
    """The split with its labels renumbered to index `names`. Bare numbers match by position."""
    numbers = {name: number for number, name in enumerate(names)}
    used = [its_names[label] for label in np.unique(split.labels) if label >= 0]
    if unknown := [name for name in used if name not in numbers]:
        numbers = {str(number): number for number in range(len(names))}
        # If the run's classes are numbers too, only a whole other numbering goes by position.
        ambiguous = all(map(str.isdigit, names)) and set(its_names) != set(numbers)
        if ambiguous or not set(its_names) <= set(numbers):
            raise UserError(
                f"The data has classes that the run does not know: {', '.join(unknown[:5])}. "
                f"Classes are matched by name; rename them to the run's, such as {names[0]}."
            )
    table = np.array([*(numbers.get(name, NEGATIVE) for name in its_names), NEGATIVE], np.int32)
    return dataclasses.replace(split, labels=table[split.labels])
