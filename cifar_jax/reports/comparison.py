"""Several runs side by side. It reads their records only: no weights, no data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex

from cifar_jax.config import flatten, split_settings
from cifar_jax.errors import UserError
from cifar_jax.reports import differences
from cifar_jax.reports.curves import Series, draw_curves
from cifar_jax.reports.document import Document, write_bytes
from cifar_jax.reports.drawing import colours
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import best_epoch, trained_epochs

SCORES = (
    "epochs",
    "best_epoch",
    "val_accuracy",
    "val_mean_class_recall",
    "val_top5_accuracy",
    "test_accuracy",
    "test_accuracy_plain",
    "test_mean_class_recall",
    "test_top5_accuracy",
    "parameters",
    "train_seconds",
)


class Spread(NamedTuple):
    mean: float | None = None
    deviation: float | None = None
    error: float | None = None  # the mean's standard error
    runs: int = 1

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% interval for the mean of a score in [0, 1]."""
        from scipy.special import stdtrit

        assert self.mean is not None and self.error is not None
        reach = stdtrit(self.runs - 1, 0.975) * self.error
        return max(self.mean - reach, 0), min(self.mean + reach, 1)


def results(folder: RunFolder) -> dict[str, Any]:
    """An ordinary run's `SCORES`; None for those that it lacks, or lacks as yet."""
    history, known = folder.history(), folder.summary()
    if history:
        best = best_epoch(history, folder.config().train.select)
        known = {**best, "epochs": history[-1]["epoch"], "best_epoch": best["epoch"], **known}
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
            error = deviation / len(values) ** 0.5
            found[name] = Spread(float(np.mean(values)), deviation, error, len(values))
    return found


def write_comparison(folders: Sequence[RunFolder], output: Path | None = None) -> Path:
    document = Document.at(Path(output or "comparison.html"))
    document.write("comparison.html", **content(document, folders))
    return document.path


def write_curves(folders: Sequence[RunFolder], output: Path) -> Path:
    """The curves alone, of one run or several, in the format that the suffix names."""
    drawing = _curves(_compared(folders), output.suffix.lower().removeprefix("."))
    if not drawing:
        raise UserError(f"{folders[0].path} has trained no epoch, so it has no curves to save.")
    write_bytes(output, drawing)
    return output


def content(document: Document, folders: Sequence[RunFolder]) -> dict[str, Any]:
    """What comparison.html shows of these runs or, given one with folds or seeds, of those."""
    group = folders[0] if len(folders) == 1 else None
    compared = _compared(folders)
    names, settings = _names(compared), [flatten(folder.config()) for folder in compared]
    differing = differences.differing(settings)
    curves = _curves(compared, "png")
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
    return {
        "title": group.path.resolve().name if group else f"{len(runs)} runs compared",
        "runs": runs,
        "overall": _overall(runs) if group else None,
        "summary": group.summary() if group else {},
        "notes": [] if group else _caveats(compared),
        "curves": curves and document.add("curves", curves),
        "differing": differing,
        "settings": {key: value for key, value in settings[0].items() if key not in differing},
    }


def _compared(folders: Sequence[RunFolder]) -> Sequence[RunFolder]:
    return (len(folders) == 1 and folders[0].members()) or folders


def _curves(folders: Sequence[RunFolder], kind: str) -> bytes | None:
    series = [
        Series(leaf.history(), leaf.config().train.select, number)
        for number, folder in enumerate(folders)
        for leaf in folder.leaves()
    ]
    if not any(trained_epochs(one.history) for one in series):
        return None
    table = differences.differing([flatten(folder.config()) for folder in folders])
    labels = differences.labels(table, _names(folders)) if len(series) > 1 else []
    return draw_curves(series, labels, kind)


def _overall(runs: Sequence[dict[str, Any]]) -> dict[str, Spread]:
    return spreads([{name: run["scores"][name].mean for name in SCORES} for run in runs])


def _names(folders: Sequence[RunFolder]) -> list[str]:
    return differences.without_common_folder([folder.path.resolve() for folder in folders])


def _caveats(folders: Sequence[RunFolder]) -> list[str]:
    if len({folder.record()["fingerprints"]["data.source"] for folder in folders}) > 1:
        return ["These runs were trained on different data, so their scores may not compare."]
    if len({tuple(split_settings(folder.config()).values()) for folder in folders}) > 1:
        return ["These runs split the data differently, so their validation images may differ."]
    return []
