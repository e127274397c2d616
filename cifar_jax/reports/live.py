"""Listeners that let people watch a run while it trains. Both take the run's folder."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from cifar_jax.errors import UserError
from cifar_jax.files import atomic
from cifar_jax.reports import events
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import Epoch, Listener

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


class CurvesListener(Listener):
    """Redraws figures/curves.png after an epoch, unless it did so a moment ago."""

    def __init__(self, folder: Path) -> None:
        self._folder = RunFolder(folder)
        self._due = time.monotonic() + LEAST_SECONDS_BETWEEN_DRAWINGS
        self._undrawn: list[Epoch] = []
        self._finished = False

    def on_steps(self, step: int, last_step: int, seconds: float) -> None:
        self._finished = step == last_step

    def on_epoch(self, history: Sequence[Epoch]) -> None:
        self._undrawn = [] if self._finished else list(history)  # the report will draw the last
        if self._undrawn and time.monotonic() >= self._due:
            self._draw()

    def close(self) -> None:
        if self._undrawn:
            self._draw()

    def _draw(self) -> None:
        started = time.monotonic()
        from cifar_jax.reports.curves import Series, draw_curves

        try:
            series = Series(self._undrawn, self._folder.config().train.select)
            with atomic(self._folder.path / "figures" / "curves.png") as draft:
                draft.write_bytes(draw_curves([series]))
        except UserError as error:  # a picture is no reason to stop training
            logger.warning("%s", error)
        self._undrawn = []
        pause = (time.monotonic() - started) / MOST_SHARE_OF_TIME
        self._due = time.monotonic() + max(pause, LEAST_SECONDS_BETWEEN_DRAWINGS)


class TensorBoardListener(Listener):
    """Keeps one event file in tensorboard/, with the epoch's number as the step."""

    def __init__(self, folder: Path) -> None:
        self._folder = Path(folder) / "tensorboard"
        self._file: Path | None = None

    def on_epoch(self, history: Sequence[Epoch]) -> None:
        if self._file and self._file.exists():
            with self._file.open("ab") as file:  # a viewer reads on from where it stopped
                file.write(_event(history[-1]))
            return
        # An earlier process may have logged epochs that were lost or cut short, so start afresh.
        earlier = list(self._folder.glob("events.out.tfevents.*.cifar_jax"))
        self._folder.mkdir(exist_ok=True)
        self._file = self._folder / f"events.out.tfevents.{time.time():.6f}.cifar_jax"
        self._file.write_bytes(events.file_start() + b"".join(map(_event, history)))
        for path in earlier:
            path.unlink()


def _event(epoch: Epoch) -> bytes:
    values = {tag: epoch[key] for key, tag in TAGS.items() if epoch[key] is not None}
    return events.scalars(epoch["epoch"], values)
