import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from cifar_jax import metrics


def outcomes(count, classes=7, seed=0):
    """Of a model whose probabilities are true."""
    generator = np.random.default_rng(seed)
    probabilities = generator.dirichlet(np.full(classes, 0.3), count)
    labels = generator.multinomial(1, probabilities).argmax(-1)
    return probabilities, labels, metrics.Outcomes.of(probabilities.astype(np.float32), labels)


def test_scores_are_scikit_learns():
    probabilities, labels, result = outcomes(500)
    predicted = probabilities.argmax(-1)
    expected = {
        "count": 500,
        "loss": reference.log_loss(labels, probabilities),
        "accuracy": reference.accuracy_score(labels, predicted),
        "top5_accuracy": reference.top_k_accuracy_score(labels, probabilities, k=5),
        "mean_class_recall": reference.balanced_accuracy_score(labels, predicted),
    }
    assert {name: result.scores()[name] for name in expected} == pytest.approx(expected)


def test_sums_weigh_examples_and_add_up():
    first = metrics.sums(np.array([0, 7, 0]), np.array([1.0, 3.0, 9.0]), np.array([1, 1, 0]))
    second = metrics.sums(np.array([2, 0]), np.array([2.0, 2.0]), np.ones(2))
    total = metrics.Sums().plus(first).plus(second)
    assert metrics.means(total) == {"loss": 2.0, "accuracy": 0.5, "top5_accuracy": 0.75}


def test_calibration_by_hand():
    confidence = np.array([1.0, 0.92, 0.62, 0.66])
    result = metrics.Outcomes.of(np.stack([confidence, 1 - confidence], -1), np.array([0, 1, 0, 0]))
    bins = metrics.reliability(result.confidence, result.correct)
    np.testing.assert_allclose(bins, [[2, 2], [0.64, 0.96], [1, 0.5]])
    assert result.scores()["calibration_error"] == pytest.approx((0.36 + 0.46) / 2)
    table = metrics.threshold_table(result.confidence, result.correct, [0, 0.9, 1, 1.1])
    assert table == [(0, 1, 0.75), (0.9, 0.5, 0.5), (1, 0.25, 1), (1.1, 0, None)]


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (7, 7), (43, 50), (9400, 10_000)])
def test_the_interval_of_a_proportion_is_wilsons(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert metrics.proportion_interval(hits, count) == pytest.approx(expected, abs=1e-4)


def test_intervals_hold_the_true_score_about_95_times_in_100():
    truth = outcomes(200_000)[2].scores()
    samples = [outcomes(150, seed=seed)[2].intervals() for seed in range(1, 401)]
    for name in ("loss", "accuracy", "mean_class_recall"):
        held = np.mean([sample[name][0] <= truth[name] <= sample[name][1] for sample in samples])
        assert 0.91 < held < 0.99, name


def test_a_few_right_answers_are_no_certainty():
    result = metrics.Outcomes.of(np.eye(2, dtype=np.float32)[[0, 0, 1, 1]], np.array([0, 0, 1, 1]))
    for name in ("accuracy", "mean_class_recall"):
        low, high = result.intervals()[name]
        assert (0.4 < low < 0.6, high) == (True, 1)
