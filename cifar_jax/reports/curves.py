"""Loss, accuracy and learning rate by epoch, for one run or several."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from cifar_jax.reports.drawing import colours, drawable, figure_bytes, styled
from cifar_jax.runs.history import Epoch, best_epoch, trained_epochs

TITLES = {
    "loss": "Loss (cross-entropy)",
    "accuracy": "Top-1 accuracy",
    "top5_accuracy": "Top-5 accuracy",
    "learning_rate": "Learning rate at the epoch's end",
}
_BEST: dict[str, Any] = {"marker": "*", "ms": 12, "mec": "black", "mew": 0.6, "ls": ""}
_ROUND: dict[str, Any] = {"steps": [1, 2, 5, 10]}
_WIDTH, _PANELS_HEIGHT, _LEGEND_ROW = 10.0, 6.0, 0.21  # inches
_LEGEND_LETTERS = 70  # so many of the widest letter fit across the figure
_SWATCH_WIDTH = 0.65  # inches, with the gaps on both sides


class Series(NamedTuple):
    history: Sequence[Epoch]
    select: str
    group: int = 0  # series of one group, such as a run's folds, share a colour


@styled()
def draw_curves(series: Sequence[Series], groups: Sequence[str] = (), kind: str = "png") -> bytes:
    """A PNG, SVG or PDF. `groups` names the runs of a comparison; one run alone needs no name."""
    return figure_bytes(curves_figure(series, groups), kind=kind)


def curves_figure(series: Sequence[Series], groups: Sequence[str]) -> Figure:
    series = [one for one in series if one.history]
    epochs = [epoch for one in series for epoch in one.history]
    keys = list(TITLES)
    if all(epoch["train_top5_accuracy"] == 1 for epoch in epochs):  # five classes or fewer
        keys.remove("top5_accuracy")

    names, legend_columns, legend_rows = _legend_layout(groups)
    height = _PANELS_HEIGHT + _LEGEND_ROW * legend_rows
    figure = Figure((_WIDTH, height))
    top = 1 - (0.7 + _LEGEND_ROW * legend_rows) / height
    grid = figure.add_gridspec(
        2, 2, left=0.07, right=0.985, bottom=0.48 / height, top=top, hspace=0.36, wspace=0.18
    )
    palette = colours(max(len(groups), 2))
    for place, key in enumerate(keys):
        axes = figure.add_subplot(grid[place])
        for one in series:
            pair = [palette[one.group]] * 2 if groups else palette[1::-1]
            _plot(axes, one, key, *pair, faint_training=bool(groups))
        _label(axes, key, [epoch["epoch"] for epoch in epochs])

    training, validation = ["#555555"] * 2 if groups else palette[1::-1]
    marks = [Line2D([], [], color=training, ls="--", label="training (augmented, as it learns)")]
    if any(epoch["val_loss"] is not None for epoch in epochs):
        best = "" if groups else f": {best_epoch(series[0].history, series[0].select)['epoch']}"
        marks.append(Line2D([], [], color=validation, label="validation (one view)"))
        marks.append(Line2D([], [], color=validation, label=f"best epoch{best}", **_BEST))
    figure.legend(handles=marks, loc="upper center", ncols=3)
    if groups:
        swatches = [Line2D([], [], color=colour, lw=3) for colour in palette[: len(names)]]
        below_marks = (0.5, 1 - 0.24 / height)
        figure.legend(
            swatches, names, loc="upper center", bbox_to_anchor=below_marks, ncols=legend_columns
        )
    return figure


def _legend_layout(groups: Sequence[str]) -> tuple[list[str], int, int]:
    """The numbered names, wrapped rather than cut, and the columns and lines that they fill."""
    wrapped = [
        textwrap.wrap(f"{number}. {drawable(name)}", _LEGEND_LETTERS, break_on_hyphens=False)
        for number, name in enumerate(groups, start=1)
    ]
    points = [
        text_to_path.get_text_width_height_descent(line, FontProperties(), ismath=False)[0]
        for lines in wrapped
        for line in lines
    ]
    columns = max(int(_WIDTH / (1.05 * max(points, default=0) / 72 + _SWATCH_WIDTH)), 1)
    rows = math.ceil(len(groups) / columns) * max(map(len, wrapped), default=0)
    return ["\n".join(lines) for lines in wrapped], columns, rows


def _plot(
    axes: Axes, series: Series, key: str, training: Any, validation: Any, *, faint_training: bool
) -> None:
    history = trained_epochs(series.history) if key == "learning_rate" else series.history

    def line(name: str, **style: Any) -> None:
        dots = "o" if len(history) <= 12 else None  # one epoch alone makes no line
        values = [epoch[name] for epoch in history]
        axes.plot([epoch["epoch"] for epoch in history], values, marker=dots, ms=3, **style)

    if key == "learning_rate":
        line(key, color=validation if faint_training else "#555555")
        return
    validated = history[-1]["val_loss"] is not None
    alpha = 0.45 if faint_training and validated else 1
    line(f"train_{key}", color=training, ls="--", lw=1.2, alpha=alpha)
    if validated:
        line(f"val_{key}", color=validation)
        best = best_epoch(history, series.select)
        axes.plot(best["epoch"], best[f"val_{key}"], color=validation, zorder=3, **_BEST)


def _label(axes: Axes, key: str, epochs: Sequence[int]) -> None:
    axes.set(title=TITLES[key], xlabel="epoch")
    axes.grid()
    margin = max(0.03 * max(epochs), 0.3)
    axes.set_xlim(min(epochs) - margin, max(epochs) + margin)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(8, **_ROUND, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, **_ROUND))
    bottom, top = axes.get_ylim()
    if "accuracy" in key:
        axes.set_ylim(max(bottom, 0), min(top, 1 + 0.04 * (1 - bottom)))
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
    else:
        axes.set_ylim((0, 1.05 * top) if key == "learning_rate" else (max(bottom, 0), top))
        axes.yaxis.set_major_formatter("{x:.4g}")
