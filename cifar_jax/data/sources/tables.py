"""Label files, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from cifar_jax.errors import UserError

_SEPARATORS = ",;\t| "
_ID_HEADINGS = ("id", "imageid", "image", "filename", "file")
_LABEL_HEADINGS = ("label", "labels", "class", "category")


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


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
