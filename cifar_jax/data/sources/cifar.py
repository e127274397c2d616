"""CIFAR-10 and CIFAR-100, as pickles or binaries: a folder, its parent, an archive or one batch."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from cifar_jax.data import archives
from cifar_jax.data.cache import Source, Writer
from cifar_jax.data.listing import entries
from cifar_jax.data.sources.cifar_classes import CLASS_NAMES
from cifar_jax.data.sources.pickles import as_text, read_pickle
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

IMAGE_BYTES = 3 * 32 * 32  # Three planes: red, green, blue.
_RECORDS_AT_A_TIME = 4096
_BATCH_NAME = re.compile(r"(data_batch_([0-9]+)|test_batch|train|test)(\.bin)?")
_CLASS_FILES = {
    (10, False): "batches.meta",
    (10, True): "batches.meta.txt",
    (100, False): "meta",
    (100, True): "fine_label_names.txt",
}


@dataclasses.dataclass(frozen=True)
class _Batch:
    """What a batch file's name says about it."""

    classes: int
    binary: bool
    split: str
    number: int

    @classmethod
    def named(cls, name: str) -> "_Batch | None":
        if not (match := _BATCH_NAME.fullmatch(name)):
            return None
        stem, number, suffix = match.groups()
        split = "test" if stem.startswith("test") else "train"
        return cls(10 if "batch" in stem else 100, bool(suffix), split, int(number or 0))


def recognise(path: Path) -> Source | None:
    if path.is_dir():
        batches = _batches_in(path)
        if not batches and (inner := _set_below(path)):
            return recognise(inner)
    else:
        batches = [path] if is_batch(path.name) else []
    if not batches:
        return None
    folder = batches[0].parent
    paths = batches + [folder / name for name in _CLASS_FILES.values() if (folder / name).is_file()]
    return Source(str(path), paths, lambda writer: _read(folder, _opened(paths), writer))


def read_archive(path: Path, writer: Writer) -> Sequence[str]:
    return _read(path, archives.members(path), writer)


def is_batch(name: str) -> bool:
    return _Batch.named(name) is not None


def _batches_in(folder: Path) -> list[Path]:
    return [Path(file) for file in entries(folder) if is_batch(file.name) and not file.is_dir()]


def _set_below(parent: Path) -> Path | None:
    """The folder in `parent` that has CIFAR in its name."""
    named = [Path(entry) for entry in entries(parent) if "cifar" in entry.name.lower()]
    found = [path for path in named if path.is_dir() and _batches_in(path)]
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise UserError(f"{parent} holds several sets: {names}. Give the path of one.")
    return found[0] if found else None


def _opened(paths: list[Path]) -> Iterator[tuple[str, IO[bytes]]]:
    for path in paths:
        with archives.reading(path), path.open("rb") as file:
            yield path.name, file


def _read(origin: Path, members: Iterable[tuple[str, IO[bytes]]], writer: Writer) -> Sequence[str]:
    """Read files in whatever order they come, since a compressed archive has only one."""
    batches: list[_Batch] = []
    class_names = {}
    for member, file in members:
        name, shown = PurePosixPath(member).name, f"{origin}/{member}"
        if name in _CLASS_FILES.values():
            class_names[name] = _read_class_names(file, shown)
        elif batch := _Batch.named(name):
            if any(_clash(batch, other) for other in batches):
                raise UserError(
                    f"{origin} holds more than one CIFAR set. Give each its own folder."
                )
            batches.append(batch)
            _add_batch(batch, file, shown, writer)
    if not batches:
        raise UserError(f"{origin} holds no CIFAR batch files. Replace it with a whole copy.")
    numbers = {batch.number for batch in batches if batch.number}
    if numbers and (absent := sorted({1, 2, 3, 4, 5} - numbers)):
        logger.warning("%s is a part of CIFAR-10: it has no data_batch_%d.", origin, absent[0])
    classes, binary = batches[0].classes, batches[0].binary
    return class_names.get(_CLASS_FILES[classes, binary]) or CLASS_NAMES[classes]


def _add_batch(batch: _Batch, file: IO[bytes], name: str, writer: Writer) -> None:
    records = _binary_records if batch.binary else _pickled_records
    for planes, labels in records(file, name, batch.classes):
        images = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        writer.add(batch.split, images, labels, part=batch.number)


def _clash(one: _Batch, other: _Batch) -> bool:
    return one == other or (one.classes, one.binary) != (other.classes, other.binary)


def _binary_records(file: IO[bytes], name: str, classes: int) -> Iterator[tuple[np.ndarray, ...]]:
    label_bytes = 1 if classes == 10 else 2  # CIFAR-100 has a coarse label before the fine one.
    size = label_bytes + IMAGE_BYTES
    with archives.reading(name):
        if not (data := file.read(size * _RECORDS_AT_A_TIME)):
            raise ValueError("it is empty")
        while data:
            if len(data) % size:
                raise ValueError(f"it is truncated, {len(data) % size} bytes into a record")
            records = np.frombuffer(data, np.uint8).reshape(-1, size)
            yield records[:, label_bytes:], _checked(records[:, label_bytes - 1], classes)
            data = file.read(size * _RECORDS_AT_A_TIME)


def _pickled_records(file: IO[bytes], name: str, classes: int) -> Iterator[tuple[np.ndarray, ...]]:
    with archives.reading(name):
        batch = read_pickle(file)
        key = "labels" if classes == 10 else "fine_labels"
        if "data" not in batch or key not in batch:
            raise ValueError(f"a CIFAR-{classes} batch has the keys 'data' and '{key}'")
        planes, labels = batch["data"], np.asarray(batch[key])
        if not isinstance(planes, np.ndarray) or planes.dtype != np.uint8:
            raise ValueError("its 'data' is not an array of uint8")
        if labels.ndim != 1 or planes.shape != (len(labels), IMAGE_BYTES):
            raise ValueError(f"it has {labels.size} labels for data of shape {planes.shape}")
        yield planes, _checked(labels, classes)


def _checked(labels: np.ndarray, classes: int) -> np.ndarray:
    if (wrong := labels[~np.isin(labels, np.arange(classes))]).size:
        raise ValueError(f"it has the label {wrong[0]}, and CIFAR-{classes} has 0 to {classes - 1}")
    return labels


def _read_class_names(file: IO[bytes], name: str) -> list[str]:
    with archives.reading(name):
        if name.endswith(".txt"):
            lines = file.read(2**20).decode("utf-8-sig").splitlines()
            return [line.strip() for line in lines if line.strip()]
        meta = read_pickle(file)
        key = "fine_label_names" if "fine_label_names" in meta else "label_names"
        return [as_text(class_name) for class_name in meta[key]]
