import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from pages import ODD_NAMES
from sklearn import metrics as reference

from cifar_jax.metrics import Outcomes
from cifar_jax.reports import answers, classes, curves, differences, drawing, embedding, epochs


def test_class_scores_agree_with_scikit_learn():
    labels, predicted = np.random.default_rng(0).integers([[5], [4]], size=(2, 200))
    options = {"labels": range(6), "average": None, "zero_division": np.nan}
    precision, recall, _, sizes = reference.precision_recall_fscore_support(
        labels, predicted, **options
    )
    scores = classes.class_scores(labels, predicted, 6)
    assert [score.number for score in scores] == np.argsort(recall).tolist()
    expected = np.stack([range(6), sizes, recall, precision], -1)
    np.testing.assert_allclose(np.array(sorted(scores), float), expected)

    shares = reference.confusion_matrix(labels, predicted, normalize="true")
    drawn = np.array([0, 3, 4])
    np.testing.assert_allclose(
        classes.confusion_shares(labels, predicted, drawn), shares[drawn][:, drawn]
    )
    counts = reference.confusion_matrix(labels, predicted) * (1 - np.eye(5))
    first = classes.commonest_confusions(labels, predicted)[0]
    assert first.images == counts[first.true, first.predicted] == counts.max()
    assert first.share == pytest.approx(shares[first.true, first.predicted])


def test_certain_mistakes_are_ranked_by_the_true_class():
    probabilities = np.float32([[1, 1e-9], [0.6, 0.4], [1, 1e-20], [0, 1]])
    assert answers.worst_mistakes(Outcomes.of(probabilities, np.ones(4, int))).tolist() == [2, 0, 1]


def test_tsne_keeps_clusters_apart_and_survives_dead_features():
    labels = np.arange(40) % 2
    points = embedding.embed(np.random.default_rng(0).normal(labels[:, None] * 9, size=(40, 64)))
    nearest = np.linalg.norm(points[:, None] - points, axis=-1).argsort()[:, 1]
    np.testing.assert_array_equal(labels[nearest], labels)
    assert np.isfinite(embedding.embed(np.zeros((40, 64)))).all()
    assert epochs.start_middle_end([1, 8, 16, 19, 24, 30]) == {1, 16, 30}


def test_drawing_leaves_the_users_matplotlib_alone():
    labels = drawing.class_labels(ODD_NAMES)
    assert labels[:4] == ["<b>x</b>", "=1+1", "$x^$", "#3"]
    assert len(labels[6]) == drawing.LONGEST_LABEL
    with matplotlib.rc_context({"text.usetex": True}):
        assert classes.draw_confusion(np.eye(10), labels, "$^$").startswith(b"\x89PNG")
        assert matplotlib.rcParams["text.usetex"]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"optimizer.learning_rate": [0.1, 3e-5]}, ["learning_rate=0.1", "learning_rate=3e-05"]),
        ({"seed": [0, 1], "log.report": [True, False]}, ["seed=0", "seed=1"]),
        ({"data.source": ["/a/b/cats", "/a/b/dogs"]}, ["source=cats", "source=dogs"]),
        (
            {"optimizer.momentum": [0.9, 0.8], "model.momentum": [0.5, 0.6]},
            [
                "optimizer.momentum=0.9, model.momentum=0.5",
                "optimizer.momentum=0.8, model.momentum=0.6",
            ],
        ),
        (
            {**{key: [1, 2, 2] for key in "abc"}, "model.name": list("xyy"), "seed": [0, 0, 1]},
            ["model=x, seed=0", "model=y, seed=0", "model=y, seed=1"],
        ),
        ({"seed": [0, 0, 1]}, ["first, seed=0", "second, seed=0", "seed=1"]),
        ({}, ["first", "second"]),
    ],
)
def test_runs_are_labelled_by_what_differs(table, expected):
    assert differences.labels(table, ["first", "second", "third"][: len(expected)]) == expected


@pytest.mark.parametrize("label", ["rate=0.001", "W" * 40, "W" * 200])
def test_the_legend_is_whole_and_inside_the_figure(label):
    scores = {f"{s}_{name}": 0.5 for s in ("train", "val") for name in curves.TITLES}
    history = [{"epoch": 1, "learning_rate": 0.1, **scores}]
    with drawing.styled():
        series = [curves.Series(history, "loss", group) for group in range(7)]
        figure = curves.curves_figure(series, [label] * 7)
        legend = figure.legends[-1]
        box = legend.get_window_extent(FigureCanvasAgg(figure).get_renderer())
    assert "".join(legend.get_texts()[-1].get_text().split()) == f"7.{label}"
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1
    assert box.y0 > figure.axes[0].bbox.y1
