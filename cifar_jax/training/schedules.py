"""Learning-rate schedules, as functions of how far the run has come, so they fit any length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cifar_jax.config.settings import SCHEDULES
from cifar_jax.runs.history import Epoch, last_improvement, trained_epochs

# From the share `t` of the decay that has passed, and its own options, to a share of the rate.
DECAYS: dict[str, Callable[..., Any]] = {
    "constant": np.ones_like,
    "linear": lambda t, floor: floor + (1 - floor) * (1 - t),
    "cosine": lambda t, floor: floor + (1 - floor) * (1 + np.cos(np.pi * t)) / 2,
    "exponential": lambda t, floor: floor**t,
    "step": lambda t, milestones, factor: factor ** np.searchsorted(sorted(milestones), t, "right"),
    "inverse_time": lambda t, factor: 1 / (1 + (1 / factor - 1) * t),
    "plateau": lambda t, patience: np.ones_like(t),  # then divided by `plateau_divisor`
}


def rate_factor(
    progress: np.ndarray,
    name: str,
    *,
    warmup: float = 0.0,
    hold: float = 0.0,
    floor: float = 0.0,
    step_share: float = 0.0,
    **options: Any,
) -> np.ndarray:
    """The share of the peak rate at each `progress`, from 0 at the first step to 1 after the last.

    The run is a linear `warmup`, then the named decay, then a `hold` at `floor`. `step_share` is
    one step's part of the run: it keeps the first warm-up step from having no rate at all.
    """
    # Milestones are shares of the whole run.
    t = progress if name == "step" else np.clip((progress - warmup) / (1 - warmup - hold), 0, 1)
    options["floor"] = floor
    decay = DECAYS[name](t, *(options[option] for option in SCHEDULES[name]))
    rise = np.minimum((progress + step_share) / warmup, 1) if warmup else 1
    return np.where(progress < 1 - hold, decay * rise, floor)


def plateau_divisor(history: Sequence[Epoch], select: str, patience: int) -> int:
    """Gains 1 each epoch, and doubles after `patience` epochs with no new best or doubling."""
    history = trained_epochs(history)
    divisor = last_event = 0
    for epoch in range(1, len(history) + 1):
        divisor += 1
        if last_improvement(history[:epoch], select) == epoch:
            last_event = epoch
        elif epoch - last_event >= patience:
            divisor, last_event = 2 * divisor, epoch
    return max(divisor, 1)
