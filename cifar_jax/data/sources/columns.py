"""Tell which columns of a table give the images, their splits and their labels."""

import collections
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from cifar_jax.data.listing import SPLIT_NAMES, is_image
from cifar_jax.data.sources.image_index import ImageIndex
from cifar_jax.data.sources.tables import ID_HEADING, IMAGE_HEADING, Columns, Table, plain
from cifar_jax.errors import UserError

_SAMPLE = 200
# The usual headings of labels. The second kind counts only where there is none of the first.
_LABEL_HEADINGS = (
    re.compile(r"labels?|class|category"),
    re.compile(r"(label|class|category|target|choice)(s|es)?(id|name|idx|index)?"),
)
_NO_LABEL = re.compile(
    r"|unnamed0|index|(image|img|file)?(width|height|size|format)|[xy](min|max)|k?fold|split|url"
    r"|date|time(stamp)?|(created|updated)at|licen[cs]e|author|photographer|annotator|notes?"
    r"|comments?|caption|text|description"
)
_SPLIT_VALUES = SPLIT_NAMES | {"dev": "val", "eval": "test"}
_SPLIT_FLAG = re.compile(rf"is({'|'.join(SPLIT_NAMES)})")
_TRUTH = {"1": True, "true": True, "0": False, "false": False}
_MISSING = re.compile(r"nan|-?inf|#?n/a|null|#[a-z0/]+[!?]", re.IGNORECASE)
_FLOAT = re.compile(r"-?[0-9]+(\.0+|(\.[0-9]+)?e\+[0-9]{1,2})", re.IGNORECASE)
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+(e-?[0-9]+)?")


class Labels(NamedTuple):
    heading: str  # what data.label_column would be, to choose these
    values: list[str]  # one for each row, and "" where it has none


def image_column(table: Table, index: ImageIndex, columns: Columns) -> int | None:
    """The column whose cells name files, if any does."""
    if (chosen := columns.index("image", table.header, table.path)) is not None:
        return chosen
    rows = table.rows[:: max(1, len(table.rows) // _SAMPLE)]
    ranks = {}
    for column, heading in enumerate(map(plain, table.header)):
        cells = [row[column] for row in rows if row[column] in index]
        # Labels and counts match numbered files by chance.
        numbers = all(_tidy(cell).isdigit() for cell in cells)
        if 4 * len(set(cells) if numbers else cells) >= len(rows):
            by_heading = bool(IMAGE_HEADING.match(heading)), bool(ID_HEADING.fullmatch(heading))
            is_named = heading not in ("", "unnamed0")  # A data frame writes its index so.
            ranks[column] = is_image(cells[0]), not numbers, *by_heading, is_named, len(set(cells))
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if any(_files(table, index, column) != _files(table, index, best[0]) for column in best[1:]):
        raise ambiguous(table.path, "image", [table.header[column] for column in best])
    return best[0] if best else None


def _files(table: Table, index: ImageIndex, column: int) -> list[list[str]]:
    return [index.find(row[column], "", None) for row in table.rows[:_SAMPLE]]


def split_column(table: Table, taken: set[int]) -> tuple[int, list[str]] | None:
    """The column that says train, val or test, or is headed like `is_valid`, and those splits."""
    for column, heading in enumerate(map(plain, table.header)):
        if column in taken or _LABEL_HEADINGS[1].fullmatch(heading):
            continue
        distinct = {cell.lower() for cell in set(table.column(column))}
        if (flag := _SPLIT_FLAG.fullmatch(heading)) and distinct <= _TRUTH.keys():
            split = SPLIT_NAMES[flag[1]]
            other = "test" if split == "train" else "train"
            return column, [split if _TRUTH[c.lower()] else other for c in table.column(column)]
        known = distinct & _SPLIT_VALUES.keys()
        if known == distinct or len(known) > 1 or (known and heading == "split"):
            for row, cell in enumerate(table.column(column)):
                if cell.lower() not in known:
                    raise UserError(
                        f"{table.where(row)}: {cell!r} is no split. Write train, val or test."
                    )
            return column, [_SPLIT_VALUES[cell.lower()] for cell in table.column(column)]
    return None


def chosen_labels(table: Table, choice: str) -> Labels:
    """The labels in the column of this heading, or in one-hot columns such as `cat,dog`."""
    parts = [choice] if plain(choice) in map(plain, table.header) else choice.split(",")
    found = [Columns(label=part.strip()).index("label", table.header, table.path) for part in parts]
    chosen = [column for column in found if column is not None]
    if len(chosen) == 1:
        return Labels(choice, _cells(table, chosen[0]))
    return _one_hot(table, chosen)


def usual_labels(table: Table, taken: set[int]) -> list[Labels]:
    """The columns that are headed `label` or the like."""
    for pattern in _LABEL_HEADINGS:
        found = [
            Labels(heading, _cells(table, column))
            for column, heading in enumerate(table.header)
            if column not in taken and pattern.fullmatch(plain(heading.rpartition(".")[2]))
        ]
        if found:
            return found
    return []


def possible_labels(table: Table, taken: set[int]) -> list[Labels]:
    """The columns whose values repeat as classes do, with one-hot columns counted as one."""
    free = {
        column: Labels(heading, _cells(table, column))
        for column, heading in enumerate(table.header)
        if column not in taken and not _NO_LABEL.fullmatch(plain(heading))
    }
    free = {column: labels for column, labels in free.items() if any(labels.values)}
    flags = [column for column, labels in free.items() if _is_flag(labels)]
    found = []
    if len(flags) > 1:
        marks = zip(*(free[column].values for column in flags), strict=True)
        counts = collections.Counter(sum(_TRUTH.get(c.lower(), 0) for c in row) for row in marks)
        if counts[1] >= 0.9 * len(table.rows) or (
            len(flags) == len(free) and counts[1] > counts[0]
        ):
            found.append(_one_hot(table, flags))
            free = {column: labels for column, labels in free.items() if column not in flags}
    for labels in free.values():
        distinct = set(labels.values) - {""}
        repeats = 1 < len(distinct) <= 0.9 * len(table.rows)
        is_alone = len(table.header) == len(taken) + 1
        measures = any(_FRACTION.fullmatch(value) or is_image(value) for value in distinct)
        if (repeats or is_alone) and not measures:
            found.append(labels)
    return found


def only_one(table: Table, choices: list[Labels]) -> Labels:
    """Columns that sort the rows alike, such as a class's number and its name, are one choice."""
    if not all(sort_alike(choices[0].values, other.values) for other in choices[1:]):
        error = ambiguous(table.path, "label", [choice.heading for choice in choices])
        if sum(map(_is_flag, choices)) > 1:
            raise UserError(f"{error} For one-hot columns, give their names with commas between.")
        raise error
    return min(choices, key=lambda c: (plain(c.heading) != "label", c.values[0].isdigit()))


def sort_alike(one: list[str], other: list[str]) -> bool:
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))


def _cells(table: Table, column: int) -> list[str]:
    cells = table.column(column)
    spelling = {cell: _tidy(cell) for cell in set(cells)}
    return [spelling[cell] for cell in cells]


def _tidy(cell: str) -> str:
    """Programs write the class 3 as 3.0 or 3e+00, and a gap as NaN or #REF!."""
    cell = unicodedata.normalize("NFKC", cell)
    if _FLOAT.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return "" if _MISSING.fullmatch(cell) else cell


def _is_flag(labels: Labels) -> bool:
    """Whether a column says yes or no, but for a few slips."""
    filled = [value.lower() for value in labels.values if value]
    return sum(value in _TRUTH for value in filled) >= 0.9 * len(filled)


def _one_hot(table: Table, columns: list[int]) -> Labels:
    headings = [table.header[column] for column in columns]
    values = []
    for row, cells in enumerate(zip(*(_cells(table, c) for c in columns), strict=True)):
        marked = [h for h, cell in zip(headings, cells, strict=True) if _TRUTH.get(cell.lower())]
        for cell in cells:
            if cell and cell.lower() not in _TRUTH:
                raise UserError(
                    f"{table.where(row)}: {cell!r} is in a one-hot column. Write 0 or 1."
                )
        if len(marked) > 1:
            raise UserError(
                f"{table.where(row)}: the image is marked as {' and '.join(marked)}, but it can "
                "have only one class. Mend the row, or choose a column with data.label_column."
            )
        values.append(marked[0] if marked else "")
    return Labels(",".join(headings), values)


def no_labels(table: Table) -> UserError:
    return UserError(
        f"{table.path} has no labels among its columns: {', '.join(table.header)}. "
        "Add a column `label`, or name one with --config.data.label_column=NAME."
    )


def ambiguous(path: Path, role: str, headings: list[str]) -> UserError:
    return UserError(
        f"{path} has several columns that could give the {role}s: "
        f"{', '.join(map(repr, headings))}. Choose one with --config.data.{role}_column=NAME."
    )
