"""Kaggle's CIFAR-10 competition: train/1.png and so on, and trainLabels.csv."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path

from cifar_jax.data.cache import Example, Source, Writer
from cifar_jax.data.listing import child, images_below, is_image, natural_key, refuse_7z
from cifar_jax.data.sources.cifar_classes import CLASS_NAMES
from cifar_jax.data.sources.tables import read_lines
from cifar_jax.errors import UserError, suggest

LABEL_FILE = "trainLabels.csv"
# With this share of rows naming CIFAR-10's classes, any other label is taken for a slip.
_CIFAR_SHARE = 0.75


def recognise(path: Path) -> Source | None:
    if path.is_dir():
        table = child(path, LABEL_FILE)
    else:
        table = path if path.suffix.lower() == ".csv" else None
    if table is None:
        return None
    folder = child(table.parent, "train")
    images = images_below(folder) if folder and folder.is_dir() else []
    if not images:
        refuse_7z(table.parent / "train.7z")
        raise UserError(f"There are no images for {table}. Put them in train/, beside it.")
    return Source(str(table), [table, *images], lambda writer: _read(table, images, writer))


def _read(table: Path, images: list[str], writer: Writer) -> list[str]:
    rows = _rows_by_id(table)
    paths = _images_by_id(images)
    for key, (line, _) in rows.items():
        if key not in paths:
            raise UserError(
                f"{table}, line {line}: train/ has no image with the id {key}. "
                "Restore the image or remove the line."
            )
    if unlabelled := [path for key, path in paths.items() if key not in rows]:
        raise UserError(
            f"{table} has no row for {unlabelled[0]} ({len(unlabelled):,} missing in all). "
            "Add the rows, or move those images out."
        )
    class_names = _class_names(table, list(rows.values()))
    number = {name.casefold(): index for index, name in enumerate(class_names)}
    writer.add_files(
        [
            Example("train", path, number[rows[key][1].casefold()], Path(path).name)
            for key, path in paths.items()
        ]
    )
    return class_names


def _id(text: str) -> str:
    """The same for 7, 007, 7.0 and 7.png."""
    stem = text.rpartition(".")[0] if is_image(text) else text
    number = re.fullmatch(r"0*([0-9]+)(\.0+)?", stem)
    return number[1] if number else stem


def _rows_by_id(table: Path) -> dict[str, tuple[int, str]]:
    rows: dict[str, tuple[int, str]] = {}
    for line, image, label in read_labels(table):
        if (key := _id(image)) in rows:
            raise UserError(
                f"{table} has the duplicate id {image}, on lines {rows[key][0]} and {line}. "
                "Keep one of them."
            )
        rows[key] = line, label
    return rows


def _images_by_id(images: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for path in images:
        if (other := paths.setdefault(_id(path.rpartition(os.sep)[2]), path)) != path:
            raise UserError(f"{other} and {path} have the same id. Keep one of them.")
    return paths


def _class_names(table: Path, rows: list[tuple[int, str]]) -> list[str]:
    known = CLASS_NAMES[10]
    strangers = [(line, label) for line, label in rows if label.casefold() not in known]
    if not strangers:
        return sorted({label.casefold() for _, label in rows})
    if len(strangers) <= len(rows) * (1 - _CIFAR_SHARE):
        line, label = strangers[0]
        raise UserError(f"{table}, line {line}: unknown class {label!r}. {suggest(label, known)}")
    spellings: dict[str, str] = {}
    for line, label in rows:
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise UserError(
                f"{table}, line {line}: {label!r} differs from {other!r} only in letter case. "
                "Spell them alike, or rename one."
            )
    return sorted(spellings.values(), key=natural_key)


_SEPARATORS = ",;\t| "
_ID_HEADINGS = ("id", "imageid", "image", "filename", "file")
_LABEL_HEADINGS = ("label", "labels", "class", "category")


def read_labels(path: Path) -> Iterator[tuple[int, str, str]]:
    """The line number, id and label of each row below the header."""
    lines = read_lines(path)
    header_number, separator, columns = _find_header(path, lines)
    header = _cells(lines[header_number - 1], separator)
    for number, line in enumerate(lines[header_number:], header_number + 1):
        cells = _cells(line, separator)
        if not line.strip(_SEPARATORS + '"\xa0') or cells == header:
            continue
        image, label = (cells[column] if column < len(cells) else "" for column in columns)
        if not image or not label or any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {number}: {line[:60]!r} is not one id and one label. "
                "Mend or remove that line."
            )
        yield number, image, label


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, tuple[int, int]]:
    """The header tells which separator is in use, and whatever is above it is a title."""
    for number, line in enumerate(lines[:100], 1):
        for separator in _SEPARATORS:
            headings = [re.sub(r"[\W_]", "", cell).lower() for cell in _cells(line, separator)]
            if separator == " " and len(headings) > 2:
                continue  # A title in words.
            ids = [headings.index(word) for word in _ID_HEADINGS if word in headings]
            labels = [column for column, word in enumerate(headings) if word in _LABEL_HEADINGS]
            if ids and len(labels) > 1:
                raise UserError(f"{path}, line {number}: two columns hold labels. Keep one.")
            if ids and labels:
                return number, separator, (ids[0], labels[0])
    raise UserError(f"{path} has no header. Put the line 'id,label' above its rows.")


def _cells(line: str, separator: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # Not a row of any table; the caller names the line.
        return []
    return [cell.strip() for cell in row]
