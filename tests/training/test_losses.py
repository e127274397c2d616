import jax
import numpy as np
import pytest
from datasets import pixels
from tiny import train

from cifar_jax import metrics
from cifar_jax.training.losses import LOSSES, class_weights, score_sums, soft_targets


def test_losses_and_targets():
    logits, targets = np.log([[0.5, 0.25, 0.25]]), soft_targets(np.array([1]), 3)
    assert LOSSES["squared_error"](logits, targets) == pytest.approx(
        [(0.25 + 0.75**2 + 0.25**2) / 3]
    )
    assert LOSSES["cross_entropy"](logits, targets) == pytest.approx([np.log(4)])
    assert soft_targets(np.array([-1]), 4).tolist() == [[0.25] * 4]


def test_scores_on_the_device_equal_those_of_evaluate_whatever_the_padding_holds():
    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet(np.ones(9), 103), rng.integers(0, 9, 103)
    logits = np.vstack([np.log(probabilities), np.full((2, 9), np.nan)])
    targets = soft_targets(np.append(labels, [0, 0]), 9)
    on_device = metrics.means(jax.jit(score_sums)(logits, targets, 1.0 * (np.arange(105) < 103)))
    expected = metrics.Outcomes.of(probabilities, labels).scores()
    assert on_device == pytest.approx({name: expected[name] for name in on_device})


def test_class_weights_average_one_over_the_training_images():
    labels = np.array([0, 0, 0, 1, -1])
    assert class_weights("balanced", labels, 2) == pytest.approx([2 / 3, 2])
    assert class_weights((1, 5), labels, 2) == pytest.approx([0.5, 2.5])
    assert class_weights((), labels, 2).tolist() == [1, 1]


def test_a_class_of_no_weight_is_not_learnt(tiny_run, digits, tmp_path):
    zeros = pixels(digits.test)[digits.test.labels == 0]
    run = train(tmp_path, {"loss.class_weights": "0,1,1,1,1,1,1,1,1,1"})
    assert (run.predict(zeros).argmax(-1) == 0).mean() == 0
    assert (tiny_run.predict(zeros).argmax(-1) == 0).mean() > 0.5
