"""A run's history, and which of its epochs is best.

The rules that read it are pure functions of the epochs so far, so a resumed run has no counters
to restore.
"""

from collections.abc import Sequence
from typing import Any

Epoch = dict[str, Any]  # one line of history.jsonl


def trained_epochs(history: Sequence[Epoch]) -> list[Epoch]:
    """The history without epoch 0, which is the fit of a head and takes no step."""
    return [epoch for epoch in history if epoch["epoch"] > 0]


def best_epoch(history: Sequence[Epoch], select: str) -> Epoch:
    """The epoch to deliver; without validation, the last. On small sets accuracy often ties."""
    if any(epoch["val_accuracy"] is None for epoch in history):
        return history[-1]
    if select == "loss":
        return min(history, key=lambda epoch: epoch["val_loss"])
    return max(history, key=lambda epoch: (epoch["val_accuracy"], -epoch["val_loss"]))


def last_improvement(history: Sequence[Epoch], select: str) -> int:
    """The first epoch to reach the best score: a tie is no improvement."""
    best, score = best_epoch(history, select), f"val_{select}"
    if best[score] is None:
        return best["epoch"]
    return next(epoch["epoch"] for epoch in history if epoch[score] == best[score])
