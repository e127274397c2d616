"""Decode a source once, into a memory-mapped file that lasts until the source's files change."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cifar_jax import files
from cifar_jax.data.dataset import NEGATIVE, SPLITS, Dataset, Split
from cifar_jax.data.images import chunk_length, fit_images, read_images
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

FORMAT = 2  # Raise this whenever the same files would decode differently.
_SECONDS_BETWEEN_NOTES = 5


class Writer:
    """Takes a source's images, a few at a time, and appends them to one file of pixels."""

    def __init__(self, pixels: BinaryIO, image_size: int):
        self.image_size = image_size
        self.count = 0
        self._pixels = pixels
        self._pieces: list[tuple[str, int, np.ndarray, np.ndarray, Sequence[str]]] = []

    def add(
        self,
        split: str,
        images: np.ndarray,
        labels: Sequence[int] | np.ndarray,
        names: Sequence[str] = (),
        *,
        part: int = 0,
    ) -> None:
        """Add uint8 [n,H,W,C] images. A split is ordered by `part`, and then by arrival."""
        self._require_room(len(images))
        step = chunk_length(self.image_size)
        for start in range(0, len(images), step):
            self._pixels.write(fit_images(images[start : start + step], self.image_size).data)
        rows = np.arange(self.count, self.count + len(images))
        self._pieces.append((split, part, rows, np.array(labels, np.int64), names))
        self.count += len(images)

    def add_files(self, examples: Sequence["Example"]) -> None:
        """Decode image files, in parallel."""
        self._require_room(len(examples))
        paths = [example.path for example in examples]
        done, last_note = 0, time.monotonic()
        for images in read_images(paths, self.image_size, min(256, chunk_length(self.image_size))):
            self._pixels.write(images.data)
            done += len(images)
            if time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
                logger.info("Decoded %d of %d images; later starts skip this.", done, len(paths))
                last_note = time.monotonic()
        for split in SPLITS:
            chosen = [i for i, example in enumerate(examples) if example.split == split]
            labels = np.array([examples[i].label for i in chosen], np.int64)
            names = [examples[i].name for i in chosen]
            self._pieces.append((split, 0, self.count + np.array(chosen, np.int64), labels, names))
        self.count += len(examples)

    def _require_room(self, count: int) -> None:
        needed = count * self.image_size**2 * 3
        if needed > shutil.disk_usage(self._pixels.name).free:
            raise UserError(
                f"{files.cache_dir()} has no room for {needed / 1e9:.2f} GB of decoded images. "
                "Lower data.image_size, or set CIFAR_JAX_CACHE to a larger disk."
            )

    def index(self) -> dict[str, dict[str, list]]:
        """The rows, labels and names of each split that has images."""
        index: dict[str, dict[str, list]] = {}
        for split, _, rows, labels, names in sorted(self._pieces, key=lambda piece: piece[:2]):
            if len(rows):
                columns = index.setdefault(split, {"rows": [], "labels": [], "names": []})
                columns["rows"] += rows.tolist()
                columns["labels"] += labels.tolist()
                columns["names"] += names
        return index


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    split: str
    path: str | Path
    label: int
    name: str


@dataclasses.dataclass(frozen=True)
class Source:
    """A recognised set of images, not yet decoded."""

    name: str  # An absolute path or a set's name. A newer entry of this name replaces the older.
    files: Iterable[str | Path]  # A change to any of these calls for decoding again.
    read: Callable[[Writer], Sequence[str]]  # Adds every image, and returns the class names.


def load(source: Source, image_size: int) -> Dataset:
    home = files.cache_dir() / "data" / _digest([source.name, image_size])
    entry = home / _digest([FORMAT, *map(_stamp, source.files)])
    with contextlib.suppress(OSError, ValueError):  # Absent or damaged: decode it.
        return _open(entry)
    with locked(home.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError):  # Another process may have just done so.
            return _open(entry)
        # Runs that have mapped an older entry keep reading it, although it loses its name.
        shutil.rmtree(home, ignore_errors=True)
        with files.atomic(entry) as draft:
            _build(source, image_size, draft)
        return _open(entry)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other process holds the lock at `path`."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path))
        except OSError as error:
            raise UserError(
                f"Cannot write in {path.parent}: {error.strerror}. "
                "Set CIFAR_JAX_CACHE to a folder with room for the decoded data."
            ) from error
        yield


def _stamp(path: str | Path) -> tuple:
    try:
        status = os.stat(path)  # noqa: PTH116 (making 100,000 Paths costs more than the calls)
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Restore the missing file."
        ) from error
    # ctime gives away a replacement that kept the size and date, as `cp -p` and `mv` do.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _build(source: Source, image_size: int, folder: Path) -> None:
    folder.mkdir()
    with (folder / "pixels").open("wb") as pixels:
        writer = Writer(pixels, image_size)
        class_names = list(source.read(writer))
    splits = writer.index()
    _check(source.name, class_names, splits)
    index = {
        "source": source.name,
        "shape": [writer.count, image_size, image_size, 3],
        "class_names": class_names,
        "splits": splits,
    }
    index["fingerprint"] = _fingerprint(_map(folder, index), class_names, splits)
    (folder / "index.json").write_text(json.dumps(index))


def _check(source: str, class_names: list[str], splits: dict[str, dict[str, list]]) -> None:
    if not splits or not class_names:
        raise UserError(f"{source} holds no labelled images. Check the path.")
    if len(set(class_names)) < len(class_names):
        twice = next(name for name in class_names if class_names.count(name) > 1)
        raise UserError(f"{source} has two classes named {twice!r}. Rename one.")
    for split, columns in splits.items():
        lowest = NEGATIVE if split == "train" else 0
        for label in (min(columns["labels"]), max(columns["labels"])):
            if not lowest <= label < len(class_names):
                raise UserError(
                    f"{source} has the label {label} in its {split} split, but its classes "
                    f"run from 0 to {len(class_names) - 1}. Mend the labels or the class names."
                )


def _fingerprint(pixels: np.ndarray, class_names: list[str], splits: dict) -> str:
    labels = {split: columns["labels"] for split, columns in splits.items()}
    digest = hashlib.sha256(json.dumps([class_names, labels]).encode())
    for columns in splits.values():
        for row in columns["rows"]:
            digest.update(pixels[row].data)
    return digest.hexdigest()[:16]


def _map(folder: Path, index: dict) -> np.ndarray:
    return np.asarray(np.memmap(folder / "pixels", np.uint8, "r", shape=tuple(index["shape"])))


def _open(folder: Path) -> Dataset:
    index = json.loads((folder / "index.json").read_text())
    pixels = _map(folder, index)
    splits: dict[str, Split | None] = dict.fromkeys(SPLITS)
    for split, columns in index["splits"].items():
        rows, names = np.array(columns["rows"]), columns["names"]
        ids = np.array(names, object) if names else np.arange(len(rows))
        splits[split] = Split(pixels, rows, np.array(columns["labels"], np.int32), ids)
    return Dataset(tuple(index["class_names"]), **splits, fingerprint=index["fingerprint"])
