"""Named arrays in NumPy's format. Images are read a few at a time, and nothing is unpickled."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from cifar_jax.data import archives
from cifar_jax.data.cache import Writer
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.data.images import CHUNK_BYTES, check_images
from cifar_jax.data.listing import SPLIT_NAMES
from cifar_jax.data.sources.labels import as_labels, number_classes
from cifar_jax.data.sources.pickles import as_text
from cifar_jax.errors import UserError

ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
    "origins": "origins",  # the hashes of the pictures that `occlude` made these from
}
_CLASS_KEYS = ("class_names", "classes", "label_names")

Pairs = dict[str, dict[str, str]]  # For each split, the name of the array in each role.


def meaning(name: str) -> tuple[str, str] | None:
    """The split and role of a name such as `x_train`, `testImages` or plain `labels`."""
    key = name.lower().removesuffix(".npy").replace("_", "").replace("-", "")
    for word, split in {"": "train", **SPLIT_NAMES}.items():
        for rest in (key.removeprefix(word), key.removesuffix(word)):
            if rest in ROLES:
                return split, ROLES[rest]
    return None


def pair_up(origin: Path, names: Iterable[str]) -> Pairs | None:
    """The arrays of each split, if all the images have labels."""
    pairs: Pairs = {}
    for name in names:
        if found := meaning(name):
            split, role = found
            if (other := pairs.setdefault(split, {}).setdefault(role, name)) != name:
                raise UserError(
                    f"In {origin}, {other} and {name} are both {split} {role}. Keep one."
                )
    if list(pairs.get("test", ())) == ["images"]:
        del pairs["test"]  # An unlabelled test set is no split.
    is_whole = all({"images", "labels"} <= roles.keys() for roles in pairs.values())
    return pairs if pairs and is_whole else None


def names_classes(name: str) -> bool:
    return name.lower().removesuffix(".npy") in _CLASS_KEYS


@dataclasses.dataclass(frozen=True)
class Arrays:
    """The members of an .npz file, or the .npy files of a folder."""

    origin: Path
    names: list[str]
    open: Callable[[str], IO[bytes]]

    def write(self, pairs: Pairs, writer: Writer) -> list[str]:
        """Add every split's images, and return the class names."""
        labels = {split: self._labels(roles["labels"]) for split, roles in pairs.items()}
        class_names, labels = number_classes(str(self.origin), self._class_names(), labels)
        for split, roles in pairs.items():
            if split != "train" and (labels[split] == NEGATIVE).all():
                continue  # Some sets mark their secret labels this way.
            origins = self._origins(roles.get("origins"), len(labels[split]))
            done = 0
            for images in self._images(roles["images"], len(labels[split])):
                these = slice(done, done := done + len(images))
                writer.add(split, images, labels[split][these], origins=origins[these])
        return class_names

    def _labels(self, name: str) -> np.ndarray:
        with archives.reading(f"{name} in {self.origin}"):
            return as_labels(self._whole(name), f"{name} in {self.origin}")

    def _origins(self, name: str | None, count: int) -> np.ndarray:
        if name is None:
            return np.zeros(count, np.uint64)  # Each image is its own original.
        with archives.reading(f"{name} in {self.origin}"):
            return self._whole(name).astype(np.uint64, casting="safe").reshape(count)

    def _class_names(self) -> list[str] | None:
        for name in filter(names_classes, self.names):
            with archives.reading(f"{name} in {self.origin}"):
                return [as_text(item) for item in self._whole(name).ravel().tolist()]
        return None

    def _whole(self, name: str) -> np.ndarray:
        with self._opened(name) as (file, shape, order, dtype):
            return np.frombuffer(file.read(), dtype).reshape(shape, order=order)

    def _images(self, name: str, count: int) -> Iterator[np.ndarray]:
        with self._opened(name) as (file, shape, order, dtype):
            if shape[:1] != (count,):
                raise UserError(
                    f"{name} in {self.origin} has the shape {list(shape)}, but there are {count} "
                    "labels. Give each image one."
                )
            channels_first = len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4
            axes = (0, 2, 3, 1) if channels_first else range(len(shape))
            try:
                check_images(dtype, tuple(shape[axis] for axis in axes))
            except UserError as error:
                raise UserError(f"{name} in {self.origin}: {error}") from error
            image_bytes = math.prod(shape[1:]) * dtype.itemsize
            # In Fortran order every image is spread over the whole array.
            step = max(1, count if order == "F" else CHUNK_BYTES // image_bytes)
            for start in range(0, count, step):
                length = min(step, count - start)
                flat = np.frombuffer(file.read(length * image_bytes), dtype)
                yield flat.reshape(length, *shape[1:], order=order).transpose(*axes)
            if file.read(1):
                raise ValueError("it is longer than its header says")

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[tuple]:
        """The file at the start of its values, and their shape, order and dtype."""
        npy = np.lib.format
        with archives.reading(f"{name} in {self.origin}"), self.open(name) as file:
            is_first_version = npy.read_magic(file) == (1, 0)
            read_header = (
                npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            )
            shape, is_fortran, dtype = read_header(file)
            if dtype.hasobject:
                raise UserError(
                    f"{name} in {self.origin} holds pickled objects, which could run code. "
                    "Save it as an array of numbers or strings."
                )
            yield file, shape, "F" if is_fortran else "C", dtype
