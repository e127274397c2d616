"""Rules that read a run's history: which epoch is best, when to stop, when to halve the rate.

They are pure functions of the epochs so far, so a resumed run has no counters to restore.
"""

import math
from collections.abc import Sequence
from typing import Any

Epoch = dict[str, Any]  # one line of history.jsonl


class Listener:
    """What the training loop tells as it goes. Override what you need."""

    def on_steps(self, step: int, last_step: int, seconds: float) -> None:
        """The devices have finished `step`, `seconds` after this process began, less compiling."""

    def on_epoch(self, history: Sequence[Epoch]) -> None:
        """An epoch has been scored; it is the last of `history`."""

    def close(self) -> None:
        """Training has ended, in whatever way."""


def best_epoch(history: Sequence[Epoch], select: str) -> Epoch:
    """The epoch to deliver; without validation, the last. On small sets accuracy often ties."""
    if history[-1]["val_accuracy"] is None:
        return history[-1]
    if select == "loss":
        return min(history, key=lambda epoch: epoch["val_loss"])
    return max(history, key=lambda epoch: (epoch["val_accuracy"], -epoch["val_loss"]))


def _last_improvement(history: Sequence[Epoch], select: str) -> int:
    """The first epoch to reach the best score: a tie is no improvement."""
    best, score = best_epoch(history, select), f"val_{select}"
    if best[score] is None:
        return best["epoch"]
    return next(epoch["epoch"] for epoch in history if epoch[score] == best[score])


def out_of_patience(history: Sequence[Epoch], select: str, patience: int, growth: float) -> bool:
    """A best at epoch e earns a budget of max(e + patience, growth * e) epochs."""
    if not patience or not history:
        return False
    best = _last_improvement(history, select)
    return len(history) >= max(best + patience, math.floor(growth * best))


def plateau_divisor(history: Sequence[Epoch], select: str, patience: int) -> int:
    """Gains 1 each epoch, and doubles after `patience` epochs with no new best or doubling."""
    divisor = last_event = 0
    for epoch in range(1, len(history) + 1):
        divisor += 1
        if _last_improvement(history[:epoch], select) == epoch:
            last_event = epoch
        elif epoch - last_event >= patience:
            divisor, last_event = 2 * divisor, epoch
    return max(divisor, 1)
