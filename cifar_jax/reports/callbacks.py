"""Callbacks that let people watch a run while it trains. Each is called with an epoch's record."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from cifar_jax.errors import UserError
from cifar_jax.files import atomic
from cifar_jax.reports import events
from cifar_jax.runs.history import Epoch

logger = logging.getLogger(__name__)

LEAST_SECONDS_BETWEEN_DRAWINGS = 10
MOST_SHARE_OF_TIME = 0.02
TAGS = {
    "train_loss": "loss/train",
    "val_loss": "loss/val",
    "train_accuracy": "accuracy/train",
    "val_accuracy": "accuracy/val",
    "train_top5_accuracy": "top5_accuracy/train",
    "val_top5_accuracy": "top5_accuracy/val",
    "learning_rate": "learning_rate",
    "images_per_second": "images_per_second",
}


class LiveCurves:
    """Redraws figures/curves.png after an epoch, unless it did so a moment ago.

    Args:
        folder: The run's folder.
        history: The epochs that ended before this process began.
        select: The validation score that marks the best epoch.
        last_step: Where training ends. The report draws that epoch, so this does not.
    """

    def __init__(
        self,
        folder: Path,
        history: Sequence[Epoch] = (),
        *,
        select: str,
        last_step: int | None = None,
    ) -> None:
        self._path = Path(folder) / "figures" / "curves.png"
        self._history, self._select, self._last_step = list(history), select, last_step
        self._due = time.monotonic() + LEAST_SECONDS_BETWEEN_DRAWINGS
        self._stale = False

    def __call__(self, epoch: Epoch) -> None:
        self._history.append(epoch)
        self._stale = epoch["step"] != self._last_step
        if self._stale and time.monotonic() >= self._due:
            self._draw()

    def close(self) -> None:
        if self._stale:
            self._draw()

    def _draw(self) -> None:
        started = time.monotonic()
        from cifar_jax.reports.curves import Series, draw_curves  # Matplotlib loads slowly

        try:
            with atomic(self._path) as draft:
                draft.write_bytes(draw_curves([Series(self._history, self._select)]))
        except UserError as error:  # a picture is no reason to stop training
            logger.warning("%s", error)
        self._stale = False
        pause = (time.monotonic() - started) / MOST_SHARE_OF_TIME
        self._due = time.monotonic() + max(pause, LEAST_SECONDS_BETWEEN_DRAWINGS)


class TensorBoard:
    """Keeps one event file in `folder`/tensorboard, with the epoch's number as the step."""

    def __init__(self, folder: Path, history: Sequence[Epoch] = ()) -> None:
        self._folder = Path(folder) / "tensorboard"
        self._history = list(history)
        self._file: Path | None = None

    def __call__(self, epoch: Epoch) -> None:
        self._history.append(epoch)
        if self._file and self._file.exists():
            with self._file.open("ab") as file:  # a viewer reads on from where it stopped
                file.write(_event(epoch))
            return
        # An earlier process may have logged epochs that were lost or cut short, so start afresh.
        earlier = list(self._folder.glob("events.out.tfevents.*.cifar_jax"))
        self._folder.mkdir(exist_ok=True)
        self._file = self._folder / f"events.out.tfevents.{time.time():.6f}.cifar_jax"
        self._file.write_bytes(events.file_start() + b"".join(map(_event, self._history)))
        for path in earlier:
            path.unlink()


def _event(epoch: Epoch) -> bytes:
    values = {tag: epoch[key] for key, tag in TAGS.items() if epoch[key] is not None}
    return events.scalars(epoch["epoch"], values)
