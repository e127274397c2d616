"""`predict --like`: a submission with the header, ids and row order of a competition's sample."""

import collections
import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cifar_jax.cli.prediction_files import Rows, probability_cells, submission_cell
from cifar_jax.data.sources.tables import Table, image_id, plain, read_table
from cifar_jax.errors import UserError, suggest

logger = logging.getLogger(__name__)

_YES_AFTER_NO = (
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("negative", "positive"),
)
_FRACTION = re.compile(r"0?[.,]0*[1-9][0-9]*")

Fill = Callable[[np.ndarray], dict[int, str]]  # an image's probabilities [C] to cells, by column


@dataclasses.dataclass(frozen=True)
class Sample:
    table: Table
    images: list[Path]  # one for each row
    others: list[int]  # the columns that do not name the image

    @classmethod
    def read(cls, path: Path, images: Sequence[Path]) -> "Sample":
        """Match the sample's rows to `images`, which may hold others too."""
        table = _without_empty_columns(read_table(path))
        by_id = collections.defaultdict(list)
        for image in images:
            by_id[image_id(image.name)].append(image)
        # Distinct ids are counted, since a column of 0s would name 0.png in every row.
        columns = range(len(table.header))
        named = [len(by_id.keys() & map(image_id, set(table.column(i)))) for i in columns]
        ids = named.index(max(named))
        chosen = [_image_of(table, row, ids, by_id) for row in range(len(table.rows))]
        others = [i for i in columns if i != ids and not named[i] == named[ids] > 1]
        if not others:
            raise UserError(f"{path} has only ids. Give the competition's sample submission.")
        if unused := len(images) - len(set(chosen)):
            logger.info("Leaving out %d images that %s does not list.", unused, path)
        return cls(table, chosen, others)

    def filler(self, class_names: Sequence[str], positive: str | None) -> Fill:
        """What the sample asks for: each class's probability, one class's, or a label."""
        columns = [i for i in self.others if self._asks(i, class_names)] or self.others
        if positive is not None and len(columns) > 1:
            raise UserError(f"--positive is for one column, and {self.table.path} has several.")
        if len(columns) > 1:
            classes = self._classes_of([self.table.header[i] for i in columns], class_names)
        elif (one := self._one_class(columns[0], class_names, positive)) is not None:
            classes = [one]
        else:
            return lambda row: {columns[0]: submission_cell(class_names[int(row.argmax())])}
        return lambda row: dict(zip(columns, probability_cells(row[classes]), strict=True))

    def lines(self, rows: Rows, fill: Fill) -> Iterator[list[str]]:
        """The submission. An image that `rows` skips keeps the sample's answer."""
        header = self.table.header
        if header != [str(number) for number in range(1, len(header) + 1)]:  # else it has none
            yield [submission_cell(heading) for heading in header]
        rows = iter(rows)
        answered = next(rows, None)
        for image, cells in zip(self.images, self.table.rows, strict=True):
            line = dict(enumerate(map(submission_cell, cells)))
            if answered and answered[0] == image:
                line.update(fill(answered[1]))
                answered = next(rows, None)
            yield list(line.values())

    def _asks(self, column: int, class_names: Sequence[str]) -> bool:
        """Whether a column is for answers. One of other text, such as remarks, is only copied."""
        cells = set(self.table.column(column))
        if all(map(_is_number, cells)) or cells <= set(class_names):
            return True
        return plain(self.table.header[column]) in map(plain, class_names)

    def _classes_of(self, headings: list[str], class_names: Sequence[str]) -> list[int]:
        """The class of each column. Headings may differ in case, or share a prefix as in c0, c1."""
        prefix = os.path.commonprefix(headings)  # noqa: RUF071 (these are no paths)
        for spelt in (headings, [heading.removeprefix(prefix) for heading in headings]):
            for spell in (str, plain):
                numbers = {spell(name): number for number, name in enumerate(class_names)}
                found = [numbers.get(spell(heading), -1) for heading in spelt]
                if sorted(found) == list(range(len(class_names))):
                    return found
        unknown = [h for h in headings if plain(h) not in map(plain, class_names)]
        missing = [name for name in class_names if plain(name) not in map(plain, headings)]
        faults = [f"the run has no class {', '.join(unknown[:5])}"] * bool(unknown)
        faults += [f"there is no column for {', '.join(missing[:5])}"] * bool(missing)
        raise UserError(
            f"The columns of {self.table.path} are not the run's classes: "
            f"{', and '.join(faults) or 'one is repeated'}. Train on the competition's class "
            "names, or use --format=probabilities."
        )

    def _one_class(
        self, column: int, class_names: Sequence[str], positive: str | None
    ) -> int | None:
        """The class whose probability the only column holds, or None if it holds labels."""
        path, heading = self.table.path, self.table.header[column]
        examples = set(self.table.column(column))
        if positive is not None:
            if positive not in class_names:
                raise UserError(
                    f"The run has no class {positive}. {suggest(positive, class_names)}"
                )
            return class_names.index(positive)
        if examples <= set(class_names):
            return None
        if heading in class_names and all(map(_is_number, examples)):
            return class_names.index(heading)
        if any(map(_FRACTION.fullmatch, examples)):
            lowered = [name.lower() for name in class_names]
            for no, yes in _YES_AFTER_NO:
                if sorted(lowered) == [no, yes]:
                    return lowered.index(yes)
            raise UserError(
                f"{path} wants a probability under {heading}, and does not say of which class. "
                f"Name it, as in --positive={class_names[-1]}."
            )
        if all(map(_is_number, examples)) and not any(map(_is_number, class_names)):
            logger.info(
                "%s has numbers under %s, and the submission has class names such as %s. "
                "For one class's probability, give --positive=CLASS.",
                *(path, heading, class_names[0]),
            )
        return None


def _without_empty_columns(table: Table) -> Table:
    """A separator at the end of each line makes one."""
    used = [any((heading, *table.column(i))) for i, heading in enumerate(table.header)]
    header, *rows = (list(itertools.compress(row, used)) for row in (table.header, *table.rows))
    return dataclasses.replace(table, header=header, rows=rows)


def _image_of(table: Table, row: int, column: int, by_id: dict[str, list[Path]]) -> Path:
    cell = table.rows[row][column]
    found = by_id.get(image_id(cell), [])
    if not found:
        missing = sum(image_id(other) not in by_id for other in table.column(column))
        raise UserError(
            f"{table.where(row)}: no image has the id {cell!r}, and {missing} of the "
            f"{len(table.rows)} rows have none. Point --images at the competition's test images."
        )
    if len(found) == 1:
        return found[0]
    ending = "/" + cell.replace("\\", "/")
    exact = [
        image
        for image in found
        if any(f"/{p.as_posix()}".endswith(ending) for p in (image, image.with_suffix("")))
    ]
    if len(exact) != 1:
        first, second, *_ = exact or found
        raise UserError(
            f"{table.where(row)}: the id {cell!r} fits both {first} and {second}. "
            "Point --images at the test folder alone."
        )
    return exact[0]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]*[.,]?[0-9]+([eE]-?[0-9]+)?", cell))
