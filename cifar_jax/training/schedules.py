"""Learning-rate schedules, as functions of how far the run has come, so they fit any length."""

from collections.abc import Sequence

import numpy as np


def rate_factor(
    progress: np.ndarray,
    name: str,
    *,
    warmup: float = 0.0,
    floor: float = 0.0,
    hold: float = 0.0,
    milestones: Sequence[float] = (),
    factor: float = 0.1,
    step_share: float = 0.0,
) -> np.ndarray:
    """The share of the peak rate at each `progress`, from 0 at the first step to 1 after the last.

    The run is a linear `warmup`, then the named decay, then a `hold` at `floor`. `step_share` is
    one step's part of the run: it keeps the first warm-up step from having no rate at all.
    """
    t = np.clip((progress - warmup) / (1 - warmup - hold), 0, 1)
    decays = {
        "constant": np.ones_like(t),
        "plateau": np.ones_like(t),  # divided by history.plateau_divisor, which needs the scores
        "linear": floor + (1 - floor) * (1 - t),
        "cosine": floor + (1 - floor) * (1 + np.cos(np.pi * t)) / 2,
        "exponential": floor**t,
        "step": factor ** np.searchsorted(sorted(milestones), progress, side="right"),
        "inverse_time": 1 / (1 + (1 / factor - 1) * t),
    }
    rise = np.minimum((progress + step_share) / warmup, 1) if warmup else 1
    return np.where(progress < 1 - hold, decays[name] * rise, floor)
