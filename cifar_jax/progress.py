"""What a person watching sees on standard error: bars on a terminal, plain lines in a pipe."""

import datetime
import logging
import sys
import time
from typing import Any

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30


class _CurrentStderr(logging.Handler):
    """Looks the stream up at each line, since a bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_logs(*, quiet: bool = False) -> None:
    """Show our log lines, unless the program has given the `cifar_jax` logger its own level."""
    package = logging.getLogger("cifar_jax")
    if package.level == logging.NOTSET:
        package.setLevel(logging.WARNING if quiet else logging.INFO)
        package.addHandler(_CurrentStderr())
        package.propagate = False


class Meter:
    """Progress through a known amount of work, with the time left.

    One that is opened inside another's work stays silent.
    """

    _outermost: "Meter | None" = None

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self._first: tuple[int, float] | None = None
        self._spoke_at = time.monotonic()
        self._bar: Any = None
        Meter._outermost = Meter._outermost or self
        if Meter._outermost is self and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
            from rich import progress as bars
            from rich.console import Console

            self._bar = bars.Progress(
                bars.BarColumn(),
                bars.TextColumn("{task.description}"),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=2,
            )
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()

    def update(self, done: int, total: int, seconds: float) -> None:
        text = f"{done:,} of {total:,} {self.unit}"
        first_done, first_seconds = self._first = self._first or (done, seconds)
        if done > first_done:
            left = (total - done) * (seconds - first_seconds) / (done - first_done)
            text += f", {datetime.timedelta(seconds=round(left))} left"
        if self._bar:
            self._bar.update(self._task, completed=done, total=total, description=text)
        elif Meter._outermost is self and time.monotonic() - self._spoke_at > SECONDS_BETWEEN_LINES:
            self._spoke_at = time.monotonic()
            logger.info("%s", text)

    def close(self) -> None:
        if Meter._outermost is self:
            Meter._outermost = None
        if self._bar:
            self._bar.stop()
