"""From what a user typed as `data.source` to a recognised set of images, not yet decoded."""

import os
from pathlib import Path

from cifar_jax.config.settings import DOWNLOADS, NAMED_SOURCES
from cifar_jax.data import archives
from cifar_jax.data.cache import Source
from cifar_jax.data.listing import entries, is_image, list_files, refuse_7z, subfolders
from cifar_jax.data.sources import (
    cifar,
    digits,
    download,
    folders,
    idx,
    label_tables,
    miniplaces,
    names,
    npy,
    npz,
    packed,
    parquet,
    tables,
    tfds,
)
from cifar_jax.data.sources.masks import without_masks
from cifar_jax.data.sources.tables import Columns
from cifar_jax.errors import UserError

_LAYOUTS = (npz, cifar, miniplaces, npy, idx)  # Each is known by a file's name.


def find(
    source: str, *, image_column: str = "", label_column: str = "", group_column: str = ""
) -> Source:
    """Recognise a set's name or a path. The keywords are the `data.*` settings of those names."""
    columns = Columns(image_column, label_column, group_column)
    if source in NAMED_SOURCES or source.startswith(tfds.PREFIX):
        _refuse_columns(source, columns)
        if source in DOWNLOADS:
            return download.source(source)
        return digits.source() if source == "digits" else tfds.source(source[len(tfds.PREFIX) :])
    try:
        # Links stay as they are, since a file's name tells its layout.
        path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100
        if not source or not (path.exists() or packed.archive_around(path)):
            raise UserError(
                f"The data source {source!r} does not exist. "
                f"Give a path, or one of {', '.join(NAMED_SOURCES)} and tfds:NAME."
            )
        return _recognise(path, columns)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot read {source}: {error}. Check the path.") from error


def _recognise(path: Path, columns: Columns) -> Source:
    refuse_7z(path)
    if archive := packed.archive_around(path):
        return packed.source(archive, path, columns, _recognise)
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path within the archive.")
    for layout in _LAYOUTS:
        if found := layout.recognise(path):
            _refuse_columns(path, columns)
            return found
    if inner := _wrapped(path):
        return _recognise(inner, columns)
    if found := _folder(path, columns) if path.is_dir() else _table(path, columns):
        return found
    raise UserError(
        f"{path} holds no data in a known layout. Give one folder of images per class, images "
        "with a table of labels, parquet, .npz or .npy files, CIFAR batches, or a zip of those."
    )


def _folder(path: Path, columns: Columns) -> Source | None:
    listing = without_masks(list_files(path))
    if found := parquet.recognise(path, [path / name for name in listing.others], columns):
        return found
    try:
        if found := label_tables.recognise(listing, columns):
            return found
        found = folders.recognise(listing, outer=columns.label == tables.FOLDER)
    except UserError:
        _refuse_packed_images(path)
        raise
    if found is None:
        _refuse_packed_images(path)
    elif columns != Columns(label=tables.FOLDER):
        _refuse_columns(path, columns)
    return found


def _table(file: Path, columns: Columns) -> Source | None:
    if not file.name.lower().endswith(tables.SUFFIXES):
        return None
    if found := parquet.recognise(file, [file], columns):
        return found
    try:
        return label_tables.recognise_file(file, columns)
    except UserError:
        _refuse_packed_images(file.parent)
        raise


def _wrapped(path: Path) -> Path | None:
    """The only folder or data file in `path`, as unpacking leaves it, unless it is a lone class."""
    if not path.is_dir():
        return None
    inside = subfolders(path)
    files = [Path(entry) for entry in entries(path) if not entry.is_dir()]
    if not inside:
        whole = [file for file in files if archives.is_archive(file) or file.suffix == ".npz"]
        if any(is_image(file.name) or tables.may_label(file.name) for file in files):
            whole = [file for file in whole if "cifar-" in file.name.lower()]
        elif len(whole) > 1:
            whole = [file for file in whole if "cifar" in file.name.lower()] or whole
        if len(whole) > 1:
            choices = ", ".join(file.name for file in whole)
            raise UserError(f"{path} holds several files: {choices}. Give one, or unpack them.")
        return whole[0] if whole else None
    if len(inside) > 1 or names.is_split(inside[0].name):
        return None
    if any(tables.may_label(file.name) for file in files):
        return None
    held = [entry.name for entry in entries(inside[0])]
    is_class = not subfolders(inside[0]) and any(map(is_image, held))
    if is_class and not any(map(tables.may_label, held)):
        return None
    return None if path.resolve().is_relative_to(inside[0].resolve()) else inside[0]


def _refuse_packed_images(folder: Path) -> None:
    """Competitions ship `train.zip` beside their table."""
    for entry in entries(folder):
        name = entry.name.partition(".")[0]
        is_unpacked = (folder / name).is_dir()
        if (names.split_in(name) == "train" or names.is_storage(name)) and not is_unpacked:
            refuse_7z(Path(entry))
            if archives.is_archive(Path(entry)):
                raise UserError(f"{entry.path} is still packed. Unpack it where it is.")


def _refuse_columns(source: str | Path, columns: Columns) -> None:
    for setting in columns.settings():
        raise UserError(f"{setting} is for a label table, and {source} has none. Unset it.")
