"""Results as a person reads them, on standard output."""

from typing import Any

_BESIDE_A_SCORE = ("_std", "_sem", "_interval")


def print_scores(scores: dict[str, Any]) -> None:
    """A line for each score. NAME_interval, NAME_std and NAME_sem go on the line of NAME."""
    shown = {
        name: value
        for name, value in scores.items()
        if not (value is None or isinstance(value, dict) or name.endswith(_BESIDE_A_SCORE))
    }
    width = max(map(len, shown), default=0) + 1
    for name, value in shown.items():
        form = ".2%" if "accuracy" in name or "recall" in name else ".4g"
        form = ".3f" if "calibration_error" in name else form
        text = format(value, form) if isinstance(value, float) else str(value)
        if f"{name}_std" in scores:
            error, deviation = (format(scores[f"{name}_{kind}"], form) for kind in ("sem", "std"))
            text += f" (mean; standard error {error}, standard deviation {deviation})"
        elif f"{name}_interval" in scores:
            low, high = (format(end, form) for end in scores[f"{name}_interval"])
            text += f" (95% interval {low} to {high})"
        print(f"{name:{width}} {text}")
