import numpy as np
import pytest

from cifar_jax.runs.history import best_epoch
from cifar_jax.training.schedules import plateau_divisor, rate_factor
from cifar_jax.training.stopping import out_of_patience


def history_of(accuracies):
    return [
        {"epoch": epoch, "val_accuracy": accuracy, "val_loss": abs(epoch - 2)}
        for epoch, accuracy in enumerate(accuracies, 1)
    ]


def test_the_vgg_rate_anneals_and_halves_on_a_plateau():
    history = history_of([*range(21), *[0] * 10])
    rates = [0.02 / plateau_divisor(history[:done], "accuracy", 5) for done in range(32)]
    assert rates[:4] == pytest.approx([0.02, 0.02, 0.01, 0.02 / 3])
    assert rates[25:27] == pytest.approx([0.0008, 0.02 / 52])
    assert rates[31] == pytest.approx(0.02 / 114)


@pytest.mark.parametrize(("best", "last"), [(1, 11), (12, 22), (29, 43)])
def test_patience_expands_with_the_best_epoch(best, last):
    history = history_of([*range(best), *[best - 1] * 30])  # a tie is no improvement
    assert not out_of_patience(history[: last - 1], "accuracy", 10, 1.5)
    assert out_of_patience(history[:last], "accuracy", 10, 1.5)


def test_selection_by_loss_and_without_validation():
    assert best_epoch(history_of([1, 2, 3]), "loss")["epoch"] == 2
    assert best_epoch(history_of([3, 3, 3]), "accuracy")["epoch"] == 2
    assert best_epoch(history_of([None] * 3), "loss")["epoch"] == 3


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("constant", {}, [1, 1, 1, 1]),
        ("linear", {"floor": 0.2, "hold": 0.5}, [1, 0.6, 0.2, 0.2]),
        ("cosine", {"warmup": 0.5, "step_share": 0.25}, [0.5, 1, 1, 0.5]),
        ("exponential", {"floor": 1e-4}, [1, 0.1, 0.01, 0.001]),
        ("step", {"milestones": (0.25, 0.7), "factor": 0.2}, [1, 0.2, 0.2, 0.04]),
        ("inverse_time", {"factor": 0.25, "hold": 0.25, "floor": 0.01}, [1, 1 / 2, 1 / 3, 0.01]),
    ],
)
def test_schedules(name, options, expected):
    assert rate_factor(np.arange(4) / 4, name, **options) == pytest.approx(expected)
