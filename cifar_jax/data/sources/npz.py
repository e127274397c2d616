"""NumPy's .npz files. Images are read a few at a time, and nothing is unpickled."""

import functools
import logging
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from cifar_jax.data import archives
from cifar_jax.data.cache import Source, Writer
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.data.images import CHUNK_BYTES, check_images
from cifar_jax.data.listing import SPLIT_NAMES, natural_key
from cifar_jax.data.sources.pickles import as_text
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

MAX_CLASSES = 100_000
_CLASS_KEYS = ("class_names", "classes", "label_names")
_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}


def recognise(path: Path) -> Source | None:
    if path.is_file() and path.suffix.lower() == ".npz":
        return Source(str(path), [path], functools.partial(_read, path))
    return None


def _read(path: Path, writer: Writer) -> list[str]:
    with archives.open_zip(path) as archive:
        members = _find_members(path, archive)
        labels = {
            split: _read_labels(path, archive, roles["labels"]) for split, roles in members.items()
        }
        class_names, labels = _classes(path, _read_class_names(path, archive), labels)
        for split, roles in members.items():
            if split != "train" and (labels[split] == NEGATIVE).all():
                continue  # Some sets mark their secret labels this way.
            done = 0
            for images in _read_images(path, archive, roles["images"], len(labels[split])):
                writer.add(split, images, labels[split][done : done + len(images)])
                done += len(images)
    return class_names


def _meaning(member: str) -> tuple[str, str] | None:
    """The split and role of a key such as `x_train`, `testImages` or plain `labels`."""
    key = member.removesuffix(".npy").lower().replace("_", "").replace("-", "")
    for word, split in {"": "train", **SPLIT_NAMES}.items():
        for rest in (key.removeprefix(word), key.removesuffix(word)):
            if rest in _ROLES:
                return split, _ROLES[rest]
    return None


def _find_members(path: Path, archive: zipfile.ZipFile) -> dict[str, dict[str, str]]:
    names = archive.namelist()
    if sorted(names) == ["arr_0.npy", "arr_1.npy"]:  # np.savez(path, images, labels)
        return {"train": {"images": "arr_0.npy", "labels": "arr_1.npy"}}
    members: dict[str, dict[str, str]] = {}
    for name in names:
        if meaning := _meaning(name):
            split, role = meaning
            if (other := members.setdefault(split, {}).setdefault(role, name)) != name:
                raise UserError(f"In {path}, {other} and {name} are both {split} {role}. Keep one.")
    if list(members.get("test", ())) == ["images"]:
        del members["test"]  # An unlabelled test set is no split.
    if not members or any(len(roles) < 2 for roles in members.values()):
        keys = ", ".join(name.removesuffix(".npy") for name in names)
        raise UserError(
            f"{path} has the keys [{keys}]. Save images and labels in pairs: x_train and y_train, "
            "and optionally x_val and y_val, x_test and y_test."
        )
    used = {name for roles in members.values() for name in roles.values()}
    if unused := [name for name in names if name not in used and not _names_classes(name)]:
        logger.warning("Not using %s in %s.", ", ".join(unused), path)
    return members


def _names_classes(member: str) -> bool:
    return member.lower().removesuffix(".npy") in _CLASS_KEYS


def _read_array(path: Path, archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archives.reading(f"{member} in {path}"), archive.open(member) as file:
        shape, fortran, dtype = _read_header(path, member, file)
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")


def _read_header(path: Path, member: str, file: IO[bytes]) -> tuple[tuple, bool, np.dtype]:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    if header[2].hasobject:
        raise UserError(
            f"{member} in {path} holds pickled objects, which could run code. "
            "Save it as an array of numbers or strings."
        )
    return header


def _read_labels(path: Path, archive: zipfile.ZipFile, member: str) -> np.ndarray:
    """Whole numbers or names, [N], from those, from a column of them, or from one-hot rows."""
    labels = _read_array(path, archive, member)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        with archives.reading(f"{member} in {path}"):
            return np.array([as_text(label) for label in labels.tolist()], str)
    if labels.dtype.kind in "biuf":
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
        if labels.ndim == 1 and np.isin(labels, np.arange(NEGATIVE, MAX_CLASSES)).all():
            return labels.astype(np.int64)
    raise UserError(
        f"{member} in {path} must give each image one class: a name, a one-hot row, or a whole "
        f"number from 0 to {MAX_CLASSES - 1:,}."
    )


def _read_class_names(path: Path, archive: zipfile.ZipFile) -> list[str] | None:
    for member in archive.namelist():
        if _names_classes(member):
            with archives.reading(f"{member} in {path}"):
                return [as_text(n) for n in _read_array(path, archive, member).ravel().tolist()]
    return None


def _classes(
    path: Path, class_names: list[str] | None, labels: dict[str, np.ndarray]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The class names, and the labels as numbers."""
    named = {split: values for split, values in labels.items() if values.dtype.kind == "U"}
    if not named:
        count = max(values.max(initial=NEGATIVE) for values in labels.values()) + 1
        return class_names or [str(number) for number in range(count)], labels
    used = {name for values in named.values() for name in values.tolist()}
    if class_names is None and len(named) < len(labels):
        raise UserError(f"{path} labels one split by name and one by number. Add class_names.")
    class_names = class_names or sorted(used, key=natural_key)
    if unknown := used - set(class_names):
        raise UserError(f"{path} has the label {min(unknown)!r}. Add it to class_names.")
    number = {name: index for index, name in enumerate(class_names)}
    for split, values in named.items():
        labels[split] = np.array([number[name] for name in values.tolist()], np.int64)
    return class_names, labels


def _read_images(
    path: Path, archive: zipfile.ZipFile, member: str, count: int
) -> Iterator[np.ndarray]:
    with archives.reading(f"{member} in {path}"), archive.open(member) as file:
        shape, fortran, dtype = _read_header(path, member, file)
        if shape[:1] != (count,):
            raise UserError(
                f"{member} in {path} has the shape {list(shape)}, but there are {count} labels. "
                "Give each image one."
            )
        channels_first = len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4
        axes = (0, 2, 3, 1) if channels_first else range(len(shape))
        try:
            check_images(dtype, tuple(shape[axis] for axis in axes))
        except UserError as error:
            raise UserError(f"{member} in {path}: {error}") from error
        image_bytes = math.prod(shape[1:])
        # In Fortran order every image is spread over the whole array.
        step = max(1, count if fortran else CHUNK_BYTES // image_bytes)
        for start in range(0, count, step):
            length = min(step, count - start)
            flat = np.frombuffer(file.read(length * image_bytes), dtype)
            yield flat.reshape(length, *shape[1:], order="F" if fortran else "C").transpose(*axes)
        if file.read(1):
            raise ValueError("it is longer than its header says")
