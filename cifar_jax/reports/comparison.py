"""Several runs side by side. It reads their records only: no weights, no data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex

from cifar_jax.config import flatten, split_settings
from cifar_jax.reports.curves import Series, draw_curves
from cifar_jax.reports.document import MISSING, Document
from cifar_jax.reports.drawing import colours
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import best_epoch

SCORES = (
    "epochs",
    "best_epoch",
    "val_accuracy",
    "val_top5_accuracy",
    "test_accuracy",
    "test_accuracy_plain",
    "test_top5_accuracy",
    "parameters",
    "train_seconds",
)


class Spread(NamedTuple):
    mean: float | None = None
    deviation: float | None = None
    error: float | None = None  # the mean's standard error


def results(folder: RunFolder) -> dict[str, Any]:
    """An ordinary run's `SCORES`; None for those that it lacks, or lacks as yet."""
    history, known = folder.history(), folder.summary()
    if history:
        best = best_epoch(history, folder.config().train.select)
        known = {**best, "epochs": len(history), "best_epoch": best["epoch"], **known}
    return {name: known.get(name) for name in SCORES}


def spreads(rows: Sequence[dict[str, Any]]) -> dict[str, Spread]:
    """Each score over several `results`. One that any of them lacks has no mean."""
    found = {}
    for name in SCORES:
        values = [row[name] for row in rows]
        if None in values:
            found[name] = Spread()
        elif len(values) == 1:
            found[name] = Spread(values[0])
        else:
            deviation = float(np.std(values, ddof=1))
            found[name] = Spread(float(np.mean(values)), deviation, deviation / len(values) ** 0.5)
    return found


def write_comparison(folders: Sequence[RunFolder], output: Path | None = None) -> Path:
    """Compare these runs or, given one with folds or seeds inside, those."""
    group = folders[0] if len(folders) == 1 else None
    if group and output is None:
        document = Document(group.path / "report.html", group.path / "figures")
    else:
        document = Document.at(Path(output or "comparison.html"))
    compared = (group and group.members()) or folders
    names = _names(compared)
    settings = [flatten(folder.config()) for folder in compared]
    keys = list(dict.fromkeys(key for one in settings for key in one))
    table = {key: [one.get(key, MISSING) for one in settings] for key in keys}
    differing = {key: row for key, row in table.items() if any(v != row[0] for v in row)}
    series = [
        Series(leaf.history(), leaf.config().train.select, number)
        for number, folder in enumerate(compared)
        for leaf in folder.leaves()
    ]
    has_epochs = any(one.history for one in series)
    runs = [
        {
            "name": name,
            "colour": to_hex(colour),
            "members": len(folder.leaves()),
            "finished": bool(folder.summary()),
            "scores": spreads([results(leaf) for leaf in folder.leaves()]),
        }
        for name, colour, folder in zip(names, colours(len(names)), compared, strict=True)
    ]
    document.write(
        "comparison.html",
        title=group.path.resolve().name if group else f"{len(runs)} runs compared",
        runs=runs,
        overall=_overall(runs) if group else None,
        summary=group.summary() if group else {},
        notes=[] if group else _caveats(compared),
        curves=document.add("curves", draw_curves(series, names)) if has_epochs else None,
        differing=differing,
        settings={key: row[0] for key, row in table.items() if key not in differing},
    )
    return document.path


def _overall(runs: Sequence[dict[str, Any]]) -> dict[str, Spread]:
    return spreads([{name: run["scores"][name].mean for name in SCORES} for run in runs])


def _names(folders: Sequence[RunFolder]) -> list[str]:
    """Each path without what all have in common."""
    paths = [folder.path.resolve() for folder in folders]
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common).as_posix() for path in paths]


def _caveats(folders: Sequence[RunFolder]) -> list[str]:
    if len({folder.record()["fingerprints"]["data.source"] for folder in folders}) > 1:
        return ["These runs were trained on different data, so their scores may not compare."]
    if len({tuple(split_settings(folder.config()).values()) for folder in folders}) > 1:
        return ["These runs split the data differently, so their validation images may differ."]
    return []
