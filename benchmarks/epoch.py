"""Where an epoch's time goes besides the model, and what feeds and checkpoints cost."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.ours import Training
from benchmarks.timing import Work, alternate, repeated
from cifar_jax.reports import callbacks
from cifar_jax.runs.checkpoints import Checkpoints, Progress
from cifar_jax.runs.folder import RunFolder
from cifar_jax.training import state_io
from cifar_jax.training.step import Context, each, prepare_batch

SCORES = [f"{s}_{name}" for s in ("train", "val") for name in ("loss", "accuracy", "top5_accuracy")]


def overheads(training: Training, **timing: Any) -> dict[str, float]:
    """Seconds of an epoch's `steps`, and of each chore alone, averaged over the input sizes.

    The difference between two whole steps would drown in noise. In a run, chores on the host
    overlap the devices' work, so their sum is the most that they can cost.
    """
    plan, feed = training.plan, training.feed()
    dispatches = plan.order.steps / training.stack
    values = {"learning_rate": 0.1, "images_per_second": 1.0, **dict.fromkeys(SCORES, 0.5)}
    history: list[dict[str, Any]] = [{"epoch": 1, "step": plan.order.steps, **values}]
    metrics = [jax.numpy.zeros(()) for _ in range(7)]  # as many as a dispatch gives

    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(path)
        events = callbacks.TensorBoard(folder.path)

        def log() -> None:
            folder.write_history(history)
            events(history[0])

        def draw_curves() -> None:
            with contextlib.closing(callbacks.LiveCurves(folder.path, select="loss")) as curves:
                curves(history[0])

        # Each piece of work, under its chore's name and how often an epoch does it.
        sides: dict[tuple[str, float, str], Work] = {
            ("data movement", 1, "order"): repeated(lambda: plan.order.epoch(0)),
            ("data movement", dispatches, "feed"): _queued(
                lambda: feed.feed.stack(*training.next_rows())
            ),
            ("logging", dispatches, "steps"): repeated(lambda: jax.device_get(metrics)),
            ("logging", 1, "epoch"): repeated(log),
            ("curves", 1, "draw"): repeated(draw_curves),
            ("checkpoint", 1, "save"): repeated(saver(training, Path(path))),
        }
        batches = feed.feed.stack(*training.next_rows())
        for size, steps in training.steps_by_size().items():
            count = dispatches * steps / plan.total_steps
            sides["steps", count, str(size)] = training.dispatches(feed, size)
            sides["augmentation", count, str(size)] = _augmentation(
                training, feed.context, batches, size
            )
        times = alternate(sides, **timing)

    seconds: dict[str, float] = {}
    for (chore, count, _), once in times.items():
        seconds[chore] = seconds.get(chore, 0.0) + count * once
    # Where epochs are short, a run skips drawings to keep them within this share.
    seconds["logging"] += min(
        seconds.pop("curves"), callbacks.MOST_SHARE_OF_TIME * seconds["steps"]
    )
    return seconds


def checkpoint_seconds(training: Training, **timing: Any) -> dict[str, float]:
    """Saving and loading the whole training state, beside `torch.save` of the same arrays."""
    tensors = [torch.tensor(np.array(leaf)) for leaf in jax.tree.leaves(training.state)]
    with tempfile.TemporaryDirectory() as path:
        file = Path(path) / "state.pt"
        functions: dict[str, Callable[[], object]] = {
            "save": saver(training, Path(path)),
            "torch.save": functools.partial(torch.save, tensors, file),
            "load": Checkpoints(Path(path), "loss").resume,
            "torch.load": functools.partial(torch.load, file),
        }
        return alternate({name: repeated(f) for name, f in functions.items()}, **timing)


def saver(training: Training, folder: Path) -> Callable[[], None]:
    """Writes one more checkpoint, and waits for it, which training does not."""
    checkpoints, progress = Checkpoints(folder, "loss"), Progress()

    def save() -> None:
        progress.step += 1
        state = training.state
        variables = {"params": state.params, **state.model_state}
        checkpoints.save(state_io.pack(progress, variables, state))
        checkpoints.wait()

    return save


def _augmentation(training: Training, context: Context, batches: Any, size: int) -> Work:
    """What one dispatch does to its pixels before the model."""
    task = dataclasses.replace(training.plan.task, input_size=size)

    @jax.jit
    def prepare(batches: Any, context: Context, key: jax.Array) -> Any:
        microbatches = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 3), batches)
        return each(lambda one: prepare_batch(task, context, context.epoch, one, key), microbatches)

    arguments = context._replace(epoch=np.int32(0)), jax.random.key(0)
    return _queued(functools.partial(prepare, training.devices.replicate(batches), *arguments))


def _queued(dispatch: Callable[[], Any]) -> Work:
    def work(times: int) -> None:
        for _ in range(times):
            result = dispatch()
        jax.block_until_ready(result)

    return work
