"""Tables as people, spreadsheets and programs save them: separated text, JSON and parquet."""

import collections
import csv
import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cifar_jax.data.archives import reading
from cifar_jax.data.listing import is_image, stem
from cifar_jax.errors import UserError, suggest

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet")
FOLDER = "folder"  # As data.label_column, this asks for the folders that the images are in.
# Headings of the column that names the pictures, as `plain` spells them.
IMAGE_HEADING = re.compile(
    r"(image|img|photo|picture|file|f(?=name))s?(file)?(id|name|path|url)?s?"
)
ID_HEADING = re.compile(rf"{IMAGE_HEADING.pattern}|id|idcode|paths?")
_SEPARATORS = ",;\t| "
_SAMPLE = 100  # The rows that the separator and the header are told from.
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(\.0+)?")

Row = tuple[int, list[str]]  # A line number and its cells.


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Cells are text without outer spaces, and every row is as long as the header."""

    path: Path
    header: list[str]  # "1", "2" and so on if the file has none
    rows: list[list[str]]
    lines: list[int]  # each row's line in the file, for messages

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def has(self, heading: str) -> bool:
        """Whether there is a column of this heading, or one for each part of `cat,dog`."""
        headings = set(map(plain, self.header))
        return plain(heading) in headings or set(map(plain, heading.split(","))) <= headings

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


@dataclasses.dataclass(frozen=True)
class Columns:
    """The headings that the user chose; "" leaves the choice to the reader."""

    image: str = ""
    label: str = ""
    group: str = ""

    def settings(self) -> list[str]:
        chosen = dataclasses.asdict(self).items()
        return [f"data.{role}_column={heading}" for role, heading in chosen if heading]

    def index(self, role: str, header: list[str], path: Path) -> int | None:
        """The position of the column that the user chose for `role`, if they chose one."""
        if not (wanted := getattr(self, role)):
            return None
        for spell in (str, plain):
            if spell(wanted) in (headings := [spell(heading) for heading in header]):
                return headings.index(spell(wanted))
        raise UserError(
            f"data.{role}_column is {wanted!r}, but {path} has no such column. "
            f"{suggest(wanted, header)}"
        )


def plain(heading: str) -> str:
    """The same for `Image ID` and `image_id`."""
    return re.sub(r"[\W_]", "", heading).casefold()


def image_id(text: str) -> str:
    """What a cell and the file that it names share: the same for 7, 007, 7.0 and train/7.PNG."""
    name = stem(text.replace("\\", "/"))
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(name)) else name


def may_label(name: str) -> bool:
    """Whether a file could be a table of labels, as a README or a licence could not."""
    return name.lower().endswith(SUFFIXES) and not re.match("readme|licen[cs]e", name.lower())


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def read_table(path: Path) -> Table:
    """Read a table, passing over title lines, empty rows and repeats of the header."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        from pyarrow import parquet

        with reading(path):
            table = _from_records(path, enumerate(parquet.read_table(path).to_pylist(), 1))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        table = _from_records(path, _json_records(path))
    else:
        table = _from_text(path, read_lines(path))
    if not table.rows:
        raise UserError(f"{path} has no rows. Give each image one, below a header.")
    return table


def _from_text(path: Path, lines: list[str]) -> Table:
    separator, width = _separator(path, [line for line in lines if line.strip()][:_SAMPLE])
    rows = _split(path, lines, separator)
    header, start = _header(rows[:_SAMPLE], width)
    table = Table(path, header, [], [])
    width = len(header)
    for line, cells in rows[start:]:
        if any(cells[width:]):
            raise UserError(
                f"{path}, line {line}: {lines[line - 1][:60]!r} has more cells than the table has "
                "columns. Mend or remove that line."
            )
        if (cells := cells[:width] + [""] * (width - len(cells))) != header:
            table.rows.append(cells)
            table.lines.append(line)
    return table


def _split(path: Path, lines: list[str], separator: str) -> list[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    with reading(path):
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((line, cells))
            line = reader.line_num + 1
    return rows


def _separator(path: Path, lines: list[str]) -> tuple[str, int]:
    """The separator that cuts most lines into equally many cells, and how many those are."""
    fits: list[tuple[int, bool, int, str]] = []
    for separator in _SEPARATORS:
        widths = collections.Counter(len(cells) for _, cells in _split(path, lines, separator))
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        if width > 1 and (separator != " " or not fits):  # Spaces also occur inside cells.
            # Commas do too, as decimal marks, so they lose a tie.
            fits.append((widths[width], separator != ",", width, separator))
    _, _, width, separator = max(fits, default=(0, False, 1, ","))
    return separator, width


def _header(rows: list[Row], width: int) -> tuple[list[str], int]:
    """The headings, and the position of the first row of data. Above the header are titles."""
    full = [
        (position, cells)
        for position, (_, cells) in enumerate(rows)
        if len(cells) >= width and sum(map(bool, cells)) >= min(2, width)
    ]
    for position, cells in full:
        if any(map(is_image, cells)):
            break
        if any(ID_HEADING.fullmatch(plain(cell)) for cell in cells):
            return cells, position + 1
    if not full:
        return [], len(rows)
    # No familiar heading: the data starts where the most varied column takes its usual form.
    ids = max(([cells[i] for _, cells in full] for i in range(width)), key=lambda c: len(set(c)))
    forms = [(is_image(cell), cell.isdigit(), bool(re.search("[0-9]", cell))) for cell in ids]
    usual = collections.Counter(reversed(forms)).most_common(1)[0][0]
    first = forms.index(usual) if any(usual) else 1
    if first == 0 or any(map(is_image, full[first - 1][1])):
        return [str(number + 1) for number in range(width)], full[0][0]
    return full[first - 1][1], full[first - 1][0] + 1


def _json_records(path: Path) -> Iterable[tuple[int, Any]]:
    """Numbered records from JSON Lines, from a list, or from a mapping of images to labels."""
    lines = read_lines(path)
    if path.suffix.lower() == ".json":
        with reading(path):
            whole = json.loads("\n".join(lines))
        if isinstance(whole, dict):
            whole = [
                {"image": key} | (value if isinstance(value, dict) else {"label": value})
                for key, value in whole.items()
            ]
        yield from enumerate(whole if isinstance(whole, list) else [], 1)
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            with reading(f"{path}, line {number}"):
                record = json.loads(line)
            yield number, record


def _from_records(path: Path, numbered: Iterable[tuple[int, Any]]) -> Table:
    records = {}
    for line, record in numbered:
        if not isinstance(record, dict):
            raise UserError(
                f"{path}, line {line}: this is no record. Write each like "
                '{"file_name": "a.jpg", "label": "cat"}.'
            )
        records[line] = _flatten(record)
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [[record.get(key, "") for key in header] for record in records.values()]
    return Table(path, header, rows, list(records))


def _flatten(value: Any, key: str = "") -> dict[str, str]:
    """Cells from nested JSON: {"a": [{"b": 1}]} has the cell "1" under the heading `a.b`."""
    if isinstance(value, list) and len(value) <= 1:
        return _flatten(value[0] if value else None, key)
    if isinstance(value, dict):
        inner = (_flatten(item, f"{key}.{name}" if key else name) for name, item in value.items())
        return {heading: cell for cells in inner for heading, cell in cells.items()}
    return {key: "" if value is None else str(value).strip()}
