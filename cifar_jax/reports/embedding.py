"""t-SNE maps of the features, coloured and labelled by class."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from cifar_jax.reports.drawing import colours, figure_bytes, styled

COMPONENTS = 50  # PCA first, as t-SNE's authors advise
LEAST_IMAGES = 5


def embed(features: np.ndarray) -> np.ndarray:
    """[N, F] to points [N, 2] within the unit square."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    count = len(features)
    if not np.ptp(features, axis=0).any():  # a dead net gives every image the same features
        return np.full((count, 2), 0.5)
    pca = PCA(min(COMPONENTS, *features.shape), random_state=0)
    start = "pca" if features.shape[1] > 1 else "random"
    tsne = TSNE(perplexity=min(30, (count - 1) / 3), init=start, max_iter=500, random_state=0)
    with threadpool_limits(1):  # beside a training run, threads only spin waiting for each other
        points = tsne.fit_transform(pca.fit_transform(features))
    return (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-12)


@styled()
def draw_embedding(
    points: np.ndarray, labels: np.ndarray, names: Sequence[str], title: str
) -> bytes:
    """`labels` [N] index `names`."""
    classes, members = np.unique(labels, return_inverse=True)
    side, font = (4.2, 9) if len(classes) <= 20 else (10.0, 8)
    figure = Figure((side, side))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), title=title)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#cccccc")
    palette = np.array(colours(len(classes)))
    x, y = points.T
    area = min(90 * side / len(points) ** 0.5, 30)
    axes.scatter(x, y, c=palette[members], s=area, alpha=0.75, linewidths=0)

    texts = [names[number] for number in classes]
    letter = font / 72 / side * 1.08
    sizes = np.array([((0.62 * len(text) + 0.9) * letter, 1.75 * letter) for text in texts])
    wanted = np.array([_densest(points[members == i]) for i in range(len(classes))])
    for text, place, colour in zip(texts, _spread_out(wanted, sizes), palette, strict=True):
        box = {"boxstyle": "round,pad=0.2", "fc": (1, 1, 1, 0.8), "ec": colour, "lw": 1.3}
        axes.text(place[0], place[1], text, size=font, ha="center", va="center", bbox=box)
    return figure_bytes(figure, fit=True)


def _densest(points: np.ndarray) -> np.ndarray:
    """Where a class's points crowd. Their median may lie in the void between two clusters."""
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    return points[np.exp(-((distances / 0.08) ** 2)).sum(1).argmax()]


def _spread_out(wanted: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The nearest centres [K, 2] at which boxes of these sizes [K, 2] cover no earlier one."""
    steps = np.linspace(-0.3, 0.3, 61)
    moves = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    moves = moves[np.linalg.norm(moves, axis=1).argsort()]
    placed = wanted.copy()
    for i, size in enumerate(sizes):
        options = np.clip(wanted[i] + moves, size / 2 - 0.04, 1.04 - size / 2)
        overlaps = (abs(options[:, None] - placed[:i]) < (size + sizes[:i]) / 2).all(-1)
        placed[i] = options[overlaps.sum(1).argmin()]
    return placed
