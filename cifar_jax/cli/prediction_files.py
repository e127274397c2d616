"""Predictions as text: our CSV files, Kaggle's submission and the MiniPlaces leaderboard's.

Each writer takes one image's probabilities [C] at a time, so the whole matrix is never in memory.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from cifar_jax.errors import UserError

if TYPE_CHECKING:
    from cifar_jax.inference.evaluation import Evaluation

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SIGNED_WORD = re.compile(r"[-+][\w.-]*")

Rows = Iterable[tuple[Path, np.ndarray]]


def write_predictions(
    out: TextIO, rows: Rows, class_names: Sequence[str], *, layout: str, top: int | None
) -> None:
    """One line for each image. `top` is how many classes to list, where the layout lists some."""
    top = min(top or (5 if layout.startswith("miniplaces") else 1), len(class_names))
    if layout.startswith("miniplaces"):
        _write_leaderboard(out, rows, class_names, top, named=layout == "miniplaces-names")
    elif layout == "kaggle":
        write_csv(out, _kaggle(rows, class_names))
    elif layout == "probabilities":
        write_csv(out, _all_classes(rows, class_names))
    else:
        write_csv(out, _best_classes(rows, class_names, top))


def write_answers(out: TextIO, evaluation: "Evaluation", class_names: Sequence[str]) -> None:
    """Each evaluated image's predicted and true class, and then every class's probability."""
    labels = [inert_cell(name) for name in class_names]
    rows = itertools.chain.from_iterable(evaluation.probability_chunks())
    images = zip(evaluation.names, evaluation.predicted, evaluation.labels, rows, strict=True)
    lines = (
        [inert_cell(name), labels[predicted], labels[true], *probability_cells(row)]
        for name, predicted, true, row in images
    )
    write_csv(out, itertools.chain([["image", "predicted", "true", *labels]], lines))


def write_csv(out: TextIO, lines: Iterable[Sequence[str]]) -> None:
    csv.writer(out, lineterminator="\n").writerows(lines)


def probability_cells(probabilities: np.ndarray) -> list[str]:
    return [f"{probability:.6g}" for probability in probabilities.tolist()]


def inert_cell(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = cell.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def submission_cell(cell: str) -> str:
    """A grader needs ids and labels such as `-ve` unchanged, and a lone word calls no function."""
    return cell if _SIGNED_WORD.fullmatch(cell) else inert_cell(cell)


def refuse_namesakes(paths: Sequence[Path], layout: str) -> None:
    """Some layouts shorten a path to an id, which must still tell the images apart."""
    if layout in ("csv", "probabilities"):
        return
    seen: dict[str, Path] = {}
    for path in paths:
        name = path.stem if layout == "kaggle" else _leaderboard_name(path)
        if seen.setdefault(name, path) is not path:
            raise UserError(
                f"{seen[name]} and {path} would share the id {name}. "
                "Point --images at the test folder alone, or use --format=csv."
            )


def _best_classes(rows: Rows, class_names: Sequence[str], top: int) -> Iterable[list[str]]:
    later = [f"{name}_{k}" for k in range(2, top + 1) for name in ("label", "probability")]
    yield ["path", "label", "probability", *later]
    for path, row in rows:
        best = _best(row, top)
        labels = (inert_cell(class_names[c]) for c in best)
        pairs = zip(labels, probability_cells(row[best]), strict=True)
        yield [inert_cell(str(path)), *itertools.chain.from_iterable(pairs)]


def _all_classes(rows: Rows, class_names: Sequence[str]) -> Iterable[list[str]]:
    yield ["path", *map(inert_cell, class_names)]
    for path, row in rows:
        yield [inert_cell(str(path)), *probability_cells(row)]


def _kaggle(rows: Rows, class_names: Sequence[str]) -> Iterable[list[str]]:
    yield ["id", "label"]
    for path, row in rows:
        yield [submission_cell(path.stem), submission_cell(class_names[int(row.argmax())])]


def _write_leaderboard(
    out: TextIO, rows: Rows, class_names: Sequence[str], top: int, *, named: bool
) -> None:
    # A name is the last part of a category such as bakery/shop.
    names = [submission_cell(name.rpartition("/")[2]) for name in class_names]
    for path, row in rows:
        best = [names[c] if named else c for c in _best(row, top)]
        print(_leaderboard_name(path), *best, sep="\t" if named else " ", file=out)


def _best(row: np.ndarray, top: int) -> np.ndarray:
    return row.argmax(0, keepdims=True) if top == 1 else np.argsort(-row, kind="stable")[:top]


def _leaderboard_name(path: Path) -> str:
    return f"{path.absolute().parent.name}/{path.name}"
