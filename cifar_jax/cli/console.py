"""Results as a person reads them, on standard output."""

from typing import Any


def print_scores(scores: dict[str, Any]) -> None:
    for name, value in scores.items():
        if value is None or isinstance(value, dict) or name.endswith(("_std", "_sem")):
            continue
        form = ".2%" if "accuracy" in name or "recall" in name else ".4g"
        text = format(value, form) if isinstance(value, float) else str(value)
        if f"{name}_std" in scores:
            error, deviation = (format(scores[f"{name}_{kind}"], form) for kind in ("sem", "std"))
            text += f" (mean; standard error {error}, standard deviation {deviation})"
        print(f"{name:21} {text}")
