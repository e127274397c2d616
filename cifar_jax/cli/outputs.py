"""The files that commands write, and the check that writing one destroys nothing."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from cifar_jax.errors import UserError
from cifar_jax.files import atomic, local_path

TABLE_SUFFIXES = (".csv", ".txt")
REDRAWN = ("report.html", "figures")  # a run's files that `report` makes from the others
_OUR_TABLE = re.compile(rb"image,predicted,true|path,label,probability")


def output_file(text: str) -> Path:
    """Outputs replace their path whole, which suits no folder, device or link."""
    path = local_path(text)
    if path.exists() and not path.is_file():
        raise UserError(f"--output={text} is a folder or a device. Name an ordinary file.")
    return path.resolve() if path.is_symlink() else path


def check_output(
    path: Path | None,
    *,
    suffixes: Sequence[str],
    runs: Sequence[str | Path] = (),
    data: str | Path | None = None,
    inputs: Iterable[str | Path] = (),
) -> None:
    """Refuse a file that is misnamed, cannot be written, or would replace something of value.

    Args:
        path: The file to write, or None for standard output.
        suffixes: Those that fit what is written, the usual one first. A name without one fits too.
        runs: The run folders or ONNX files that the command opens. Their data is protected too.
        data: A source of labelled images that the command reads.
        inputs: Any other files that it reads.
    """
    if path is None:
        return
    _refuse_run_file(path)
    if path.exists():
        if not path.is_file():
            raise UserError(f"The output {path} is a folder or a device. Name an ordinary file.")
        _refuse_same_file(path, [*map(local_path, runs), *inputs], "this command reads")
    if path.suffix and path.suffix.lower() not in suffixes:
        raise UserError(
            f"The output {path} would not be a {path.suffix} file. "
            f"End its name with {' or '.join(suffixes)}."
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"Cannot write {path}: {folder} is no writable folder. Use another path.")
    if path.exists():
        with _silence():  # how the data would be read is no news to this command
            for source, files in _data_files(runs, data):
                _refuse_same_file(path, files, f"belongs to the data {source}")
        _refuse_label_table(path)


@contextlib.contextmanager
def text_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    # surrogateescape: a file name that is not UTF-8 is written as the bytes that it has
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as out,
    ):
        yield out


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _refuse_same_file(path: Path, files: Iterable[str | Path], role: str) -> None:
    """Compares the files themselves, so links and other spellings of a path hide nothing."""
    own = path.stat()
    for file in files:
        with contextlib.suppress(OSError):  # what is missing cannot be replaced
            if os.path.samestat(own, Path(file).stat()):
                raise UserError(f"The output would replace {file}, which {role}. Use another name.")


def _refuse_run_file(path: Path) -> None:
    """Any run's, not only those named. A file of one's own may lie beside them."""
    path = path.resolve()
    for folder in (parent for parent in path.parents if (parent / "config.json").is_file()):
        from cifar_jax.runs.folder import OWN_FILES, RunFolder

        try:
            RunFolder(folder).record()
        except UserError:
            continue
        name = path.relative_to(folder).parts[0].lower()
        if name in OWN_FILES and name not in REDRAWN:
            raise UserError(f"The output {path} is part of the run {folder}. Use another name.")


def _refuse_label_table(path: Path) -> None:
    """The labels of data that no run here names, as with an ONNX file, are known by their name."""
    from cifar_jax.data.sources import names, tables

    if path.suffix.lower() not in tables.SUFFIXES or re.search("submi|pred|prob", path.stem, re.I):
        return
    if names.promises_labels(path.stem) and names.split_in(path.stem) != "test":
        with path.open("rb") as file:
            if not _OUR_TABLE.match(file.readline(2**10)):
                raise UserError(f"The output would replace the labels {path}. Use another name.")


def _data_files(
    runs: Sequence[str | Path], data: str | Path | None
) -> Iterator[tuple[str, Iterable[str | Path]]]:
    """Each source that `data` or a run names, with the files that it consists of."""
    from cifar_jax.data import sources
    from cifar_jax.data.loading import COLUMN_KEYS
    from cifar_jax.runs.folder import RunFolder

    named = [data]
    columns: list[dict[str, str]] = [{}]
    for run in runs:
        with contextlib.suppress(UserError):  # loading says what is wrong with a run
            settings = RunFolder(run).config().data
            named += [settings.source, settings.extra]
            columns.insert(0, {key: settings[key] for key in COLUMN_KEYS})
    for source in dict.fromkeys(map(str, filter(None, named))):
        for chosen in columns:
            with contextlib.suppress(UserError):  # a run's data may be gone, or have other columns
                yield source, sources.find(source, **chosen).files
                break
