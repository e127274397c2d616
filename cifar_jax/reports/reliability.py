"""The reliability plot: how often answers of each confidence were right."""

import numpy as np
from matplotlib.figure import Figure

from cifar_jax.metrics import Reliability, proportion_interval
from cifar_jax.reports.drawing import figure_bytes, styled


@styled()
def draw_reliability(bins: Reliability, title: str) -> bytes:
    figure = Figure((4.0, 4.3))
    axes = figure.add_axes((0.16, 0.33, 0.79, 0.6), title=title, ylabel="right answers")
    counts = figure.add_axes((0.16, 0.11, 0.79, 0.17), xlabel="confidence", ylabel="images")
    for each in (axes, counts):
        each.set_xlim(0, 1.02)
        each.xaxis.set_major_formatter("{x:.0%}")
    axes.set_ylim(0, 1.03)
    axes.tick_params(labelbottom=False)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid()

    intervals = map(proportion_interval, bins.accuracy * bins.count, bins.count)
    low, high = np.array(list(intervals)).T
    axes.plot([0, 1], [0, 1], color="#888888", ls="--", lw=1)
    axes.vlines(bins.confidence, low, high, alpha=0.45)
    axes.plot(bins.confidence, bins.accuracy, marker="o", ms=4)

    centres = (np.minimum(bins.confidence * 10, 9).astype(int) + 0.5) / 10
    counts.bar_label(counts.bar(centres, bins.count, width=0.09, alpha=0.45), size=7, fmt="%d")
    counts.set(yticks=[], ylim=(0, 1.25 * bins.count.max()))
    return figure_bytes(figure)
