"""Predictions as text: our CSV, Kaggle's submission and the MiniPlaces leaderboard's."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from cifar_jax.errors import UserError


def write_predictions(
    out: TextIO,
    paths: Sequence[Path],
    chunks: Iterable[np.ndarray],
    class_names: Sequence[str],
    *,
    layout: str,
    top: int | None,
) -> None:
    """One line for each path, from probabilities that arrive in chunks of [n, C]."""
    top = min(top or (5 if layout.startswith("miniplaces") else 1), len(class_names))
    if layout == "miniplaces-names":  # the last part of a category such as bakery/shop
        class_names = [name.rpartition("/")[2] for name in class_names]
    labels = [inert_cell(name) for name in class_names]
    writer = csv.writer(out, lineterminator="\n")
    if layout == "csv":
        later = [f"{name}_{k}" for k in range(2, top + 1) for name in ("label", "probability")]
        writer.writerow(["path", "label", "probability", *later])
    else:
        _refuse_namesakes(paths, layout)
    if layout == "kaggle":
        writer.writerow(["id", "label"])

    for path, row in zip(paths, (row for chunk in chunks for row in chunk), strict=True):
        best = np.argsort(-row, kind="stable")[:top]
        if layout == "csv":
            cells = [cell for c in best for cell in (labels[c], f"{row[c]:.6g}")]
            writer.writerow([inert_cell(str(path)), *cells])
        elif layout == "kaggle":
            writer.writerow([inert_cell(path.stem), labels[best[0]]])
        elif layout == "miniplaces":
            print(_leaderboard_name(path), *best, file=out)
        else:
            print(_leaderboard_name(path), *(labels[c] for c in best), sep="\t", file=out)


def write_answers(
    out: TextIO,
    names: Sequence[str],
    probabilities: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
) -> None:
    """Each evaluated image's predicted and true class."""
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["image", "predicted", "true"])
    for name, predicted, true in zip(names, probabilities.argmax(-1), labels, strict=True):
        writer.writerow(map(inert_cell, (name, class_names[predicted], class_names[true])))


def inert_cell(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _leaderboard_name(path: Path) -> str:
    return f"{path.absolute().parent.name}/{path.name}"


def _refuse_namesakes(paths: Sequence[Path], layout: str) -> None:
    seen: dict[str, Path] = {}
    for path in paths:
        name = path.stem if layout == "kaggle" else _leaderboard_name(path)
        if seen.setdefault(name, path) is not path:
            raise UserError(
                f"{seen[name]} and {path} would share the id {name}. "
                "Point --images at the test folder alone, or use --format=csv."
            )
