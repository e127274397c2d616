"""Decode a source once, into memory-mapped files that last until the source's files change."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax import files
from cifar_jax.data.dataset import NEGATIVE, SPLITS, Dataset, Split
from cifar_jax.data.decoding import Decoding
from cifar_jax.data.hashing import hash_text
from cifar_jax.data.images import Unreadable
from cifar_jax.data.store import Appender, Store
from cifar_jax.data.writer import Example, Writer
from cifar_jax.errors import UserError

__all__ = ["Example", "Source", "Writer", "load", "load_once", "locked"]

FORMAT = 4  # Raise this whenever the same files would decode differently.
_DAMAGED = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


@dataclasses.dataclass(frozen=True)
class Source:
    """A recognised set of images, not yet decoded."""

    name: str  # An absolute path or a set's name. A newer entry of this name replaces the older.
    files: Iterable[str | Path]  # A change to any of these calls for reading again.
    read: Callable[[Writer], Sequence[str]]  # Adds every image, and returns the class names.


def load(source: Source, rule: int | Decoding, settings: Sequence[str] = ()) -> Dataset:
    """`settings` are those that decide how the source's files are understood."""
    rule = Decoding.of(rule)
    # The value range is no part of the key, since deep images are stored unscaled.
    key = [FORMAT, source.name, rule.image_size, rule.fit, rule.is_format_1]
    home = files.cache_dir() / "data" / _digest(key)
    stamps = {str(path): _stamp(path) for path in source.files}
    reads_heic = importlib.util.find_spec("pillow_heif") is not None
    entry = home / _digest([list(stamps.values()), settings, reads_heic])
    with contextlib.suppress(*_DAMAGED):  # Absent or damaged: decode it.
        return _open(entry, rule)
    with locked(home.with_suffix(".lock")):
        with contextlib.suppress(*_DAMAGED):  # Another process may have just done so.
            return _open(entry, rule)
        earlier = _earlier_store(home, entry)
        with files.atomic(entry) as draft:
            draft.mkdir(parents=True)
            _build(source, rule, draft, stamps, earlier)
            # Runs that have mapped an older entry keep reading it, although it loses its name.
            for other in set(home.iterdir()) - {draft}:
                shutil.rmtree(other, ignore_errors=True)
        return _open(entry, rule)


def load_once(source: Source, rule: Decoding) -> Dataset:
    """For a source without files to stamp. Its disk space is freed with the dataset."""
    try:
        files.cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=files.cache_dir(), ignore_cleanup_errors=True
        ) as folder:
            _build(source, rule, Path(folder), {}, None)
            return _open(Path(folder), rule)
    except OSError as error:
        raise _cannot_write(files.cache_dir(), error) from error


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other process holds the lock at `path`."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path))
        except OSError as error:
            raise _cannot_write(path.parent, error) from error
        yield


def _cannot_write(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write in {folder}: {error.strerror}. "
        "Set CIFAR_JAX_CACHE to a folder with room for the decoded data."
    )


def _stamp(path: str | Path) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116 (making 100,000 Paths costs more than the calls)
    except OSError as error:  # Whatever reads the file will say so, by name.
        return hash_text(f"{path} {error.errno}")
    # ctime gives away a replacement that kept the size and date, as `cp -p` and `mv` do.
    return hash_text(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _earlier_store(home: Path, entry: Path) -> Store | None:
    """The source as it was last decoded: its unchanged files need no decoding now."""
    for folder in set(home.glob("[!.]*")) - {entry}:
        with contextlib.suppress(*_DAMAGED):
            return Store(folder, *json.loads((folder / "index.json").read_text())["store"])
    return None


def _build(
    source: Source, rule: Decoding, folder: Path, stamps: Mapping[str, int], earlier: Store | None
) -> None:
    with Appender(folder) as appender:
        writer = Writer(appender, rule, stamps, earlier)
        class_names = list(source.read(writer))
    shape = (appender.count, appender.plane_count, rule.image_size)
    store = Store(folder, *shape)
    splits, names = writer.tables(store.hashes)
    if splits or not writer.unreadable:
        _check(source.name, class_names, splits)
    np.savez(folder / "splits.npz", **splits)  # type: ignore[arg-type]
    fingerprint = _format_1_fingerprint if rule.is_format_1 else _fingerprint
    index = {
        "source": source.name,
        "store": shape,
        "class_names": class_names,
        "names": names,
        "unreadable": writer.unreadable,
        "fingerprint": fingerprint(store, class_names, splits),
    }
    (folder / "index.json").write_text(json.dumps(index))


def _check(source: str, class_names: list[str], splits: dict[str, np.ndarray]) -> None:
    if not splits or not class_names:
        raise UserError(f"{source} holds no labelled images. Check the path.")
    if len(set(class_names)) < len(class_names):
        twice = next(name for name in class_names if class_names.count(name) > 1)
        raise UserError(f"{source} has two classes named {twice!r}. Rename one.")
    for split, table in splits.items():
        lowest = NEGATIVE if split == "train" else 0
        for label in (table["label"].min(), table["label"].max()):
            if not lowest <= label < len(class_names):
                raise UserError(
                    f"{source} has the label {label} in its {split} split, but its classes "
                    f"run from 0 to {len(class_names) - 1}. Mend the labels or the class names."
                )


def _fingerprint(store: Store, class_names: list[str], splits: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps([class_names, list(splits)]).encode())
    for table in splits.values():
        for column in (store.hashes[table["row"]], table["label"], table["origin"], table["group"]):
            digest.update(column.tobytes())
    return digest.hexdigest()[:16]


def _format_1_fingerprint(
    store: Store, class_names: list[str], splits: dict[str, np.ndarray]
) -> str:
    """Of the resized pixels, so it holds for one image size only."""
    labels = {split: table["label"].tolist() for split, table in splits.items()}
    digest = hashlib.sha256(json.dumps([class_names, labels]).encode())
    for table in splits.values():
        for row in table["row"]:
            digest.update(store.pixels[row].data)
    return digest.hexdigest()[:16]


def _open(folder: Path, rule: Decoding) -> Dataset:
    index = json.loads((folder / "index.json").read_text())
    store = Store(folder, *index["store"])
    splits: dict[str, Split | None] = dict.fromkeys(SPLITS)
    with np.load(folder / "splits.npz") as tables:
        for split, table in tables.items():
            names = index["names"][split]
            splits[split] = Split(
                pixels=store.pixels,
                rows=table["row"].copy(),
                labels=table["label"].astype(np.int32),
                ids=np.array(names, object) if names else np.arange(len(table)),
                hashes=store.hashes[table["row"]],
                origins=table["origin"].copy(),
                groups=table["group"].copy(),
                deep=store.deep and store.deep.with_range(rule.value_range),
            )
    return Dataset(
        tuple(index["class_names"]),
        **splits,
        fingerprint=index["fingerprint"],
        decoding=rule,
        unreadable=tuple(Unreadable(*file) for file in index["unreadable"]),
    )
