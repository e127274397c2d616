"""What every source becomes: class names and up to three views of one array of pixels."""

import dataclasses
from collections.abc import Sequence

import numpy as np

SPLITS = ("train", "val", "test")
NEGATIVE = -1  # The label of a training image that belongs to no class.


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a pixel array, which may be memory-mapped. Only `take` reads pixels."""

    pixels: np.ndarray  # uint8 [M,S,S,3], shared by all the splits of a dataset
    rows: np.ndarray  # int64 [N], into `pixels`
    labels: np.ndarray  # int32 [N]
    ids: np.ndarray  # [N], file names, or positions within the source's split

    @classmethod
    def from_arrays(cls, images: np.ndarray, labels: Sequence[int] | np.ndarray) -> "Split":
        """A view of uint8 [N,S,S,3] images that are already in memory."""
        rows = np.arange(len(images))
        return cls(images, rows, np.asarray(labels, np.int32), rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def image_size(self) -> int:
        return self.pixels.shape[1]

    def take(self, indices: np.ndarray) -> np.ndarray:
        """A fresh uint8 [n,S,S,3] array of the images at `indices`."""
        return self.pixels.take(self.rows[indices], axis=0)

    def subset(self, indices: np.ndarray) -> "Split":
        return Split(self.pixels, self.rows[indices], self.labels[indices], self.ids[indices])

    def join(self, other: "Split") -> "Split":
        """This split followed by another of the same dataset."""
        if other.pixels is not self.pixels:
            raise ValueError("Only splits of one dataset can be joined.")
        return Split(
            self.pixels,
            np.concatenate([self.rows, other.rows]),
            np.concatenate([self.labels, other.labels]),
            np.concatenate([self.ids, other.ids]),
        )

    def names(self) -> list[str]:
        """Each image's file name or, where it has none, its position in the source."""
        return [str(name) for name in self.ids.tolist()]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """`fingerprint` covers the whole source's pixels, labels and class names, and no path."""

    class_names: tuple[str, ...]
    train: Split | None
    val: Split | None
    test: Split | None
    fingerprint: str
