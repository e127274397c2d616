"""The one error that users see."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a mistyped name: the nearest choice, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


class Interrupted(KeyboardInterrupt):
    """Training saved a checkpoint and stopped, on the signal with this number."""

    def __init__(self, signal_number: int, advice: str = "The same command resumes.") -> None:
        super().__init__(f"Stopped and saved. {advice}")
        self.signal_number = signal_number
