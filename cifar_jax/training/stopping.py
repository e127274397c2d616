"""When a run ends: at its last step, out of patience, or because it has failed."""

import math
from collections.abc import Sequence

from ml_collections import ConfigDict

from cifar_jax.errors import UserError
from cifar_jax.runs.history import Epoch, last_improvement

DEAD_STEPS = 100  # in a row, in which the net gives every image the same answer


class Failed(Exception):
    """Training cannot recover. The text says what happened."""


def out_of_patience(history: Sequence[Epoch], select: str, patience: int, growth: float) -> bool:
    """A best at epoch e earns a budget of max(e + patience, growth * e) epochs."""
    if not patience or not history:
        return False
    best = last_improvement(history, select)
    return history[-1]["epoch"] >= max(best + patience, math.floor(growth * best))


def lost_patience(config: ConfigDict, history: Sequence[Epoch]) -> bool:
    train = config.train
    return out_of_patience(history, train.select, train.patience, train.patience_growth)


def diverged(step: int) -> Failed:
    return Failed(f"The loss stopped being finite by step {step}")


def died(step: int) -> Failed:
    return Failed(
        f"For {DEAD_STEPS} steps up to step {step}, the net has given every image the same "
        "answer, so its units have died and cannot learn"
    )


def advice(failure: Failed, config: ConfigDict, kept_steps: Sequence[int]) -> UserError:
    return UserError(
        str(failure)
        + (f"; the checkpoint of step {kept_steps[-1]} is kept.\n" if kept_steps else ".\n")
        + f"Lower optimizer.learning_rate (now {config.optimizer.learning_rate:g}), "
        "or set schedule.warmup=0.05, optimizer.clip_norm=1 or precision=float32."
    )
