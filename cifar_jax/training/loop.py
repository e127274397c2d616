"""The training loop: dispatch steps, score each epoch, save, and tell the listeners."""

import collections
import logging
import math
import signal
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cifar_jax import metrics, parallel
from cifar_jax.errors import Interrupted, UserError
from cifar_jax.inference.classifier import Classifier
from cifar_jax.runs.checkpoints import Checkpoint, Checkpoints, Progress
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import Epoch, Listener, out_of_patience, plateau_divisor
from cifar_jax.training import setup, state_io
from cifar_jax.training.batches import Feed
from cifar_jax.training.clock import Clock
from cifar_jax.training.interrupts import Interrupts
from cifar_jax.training.schedules import rate_factor
from cifar_jax.training.step import TrainState, all_finite, compile_calibration, compile_steps
from cifar_jax.transforms.preprocess import Preprocess

logger = logging.getLogger(__name__)

# The host reads a dispatch's results only once later ones are queued, so devices never wait.
DISPATCHES_AHEAD = 2
# Accelerators finish a small batch faster than Python can launch the next.
IMAGES_PER_ACCELERATOR_DISPATCH = 2048
CALIBRATION_BATCH = 128


class Trainer:
    """Takes one run from its latest checkpoint, or from the start, to where it should stop."""

    def __init__(
        self,
        plan: setup.Plan,
        folder: RunFolder,
        parent: Classifier | None,
        listeners: Sequence[Listener],
    ) -> None:
        self.plan, self.folder, self.parent, self.listeners = plan, folder, parent, listeners
        self.config, self.devices = plan.config, plan.method.devices
        self.checkpoints = Checkpoints(folder.path, self.config.train.select)
        self.writes = parallel.host_index() == 0
        self.last_step = min(plan.total_steps, self.config.train.max_steps or plan.total_steps)

    def run(self) -> Progress:
        saved = self.checkpoints.resume()
        self.progress = saved.progress if saved else Progress()
        parallel.on_first_host(self._tidy_folder)
        if self._should_stop():
            return self.progress
        if saved:
            logger.info("Resuming at step %d.", self.progress.step)
        self._seconds_before = self.progress.train_seconds, self.progress.compile_seconds
        with Clock() as self.clock, Interrupts() as self.interrupts:
            self._start(saved)
            del saved
            try:
                while not self._should_stop():
                    self._train_epoch()
            finally:
                self.checkpoints.wait()
        return self.progress

    def _tidy_folder(self) -> None:
        """Make the folder agree with the checkpoint: a killed run may have got further."""
        self.checkpoints.discard_after(self.progress.step)
        if not self._should_stop():
            self.progress.partial = None
            self.folder.forget_ending()
        self.folder.write_history(self.progress.scored)

    def _should_stop(self) -> bool:
        train = self.config.train
        return self.progress.step >= self.last_step or out_of_patience(
            self.progress.history, train.select, train.patience, train.patience_growth
        )

    def _start(self, saved: Checkpoint | None) -> None:
        plan = self.plan
        self.progress.partial = None
        if saved:
            arrays = self.folder.preprocess_arrays()
        else:
            arrays = setup.fit_preprocessing(plan, self.parent).arrays()
            parallel.on_first_host(lambda: self.folder.write_preprocess_arrays(arrays))
        self.preprocess = Preprocess.restore(arrays, **self.config.preprocess)
        self.sample = setup.sample_inputs(plan, self.preprocess)
        if saved:
            state = state_io.restore(plan, saved)
        else:
            state = setup.initial_state(plan, self.sample, self.parent)
        self.state: TrainState = self.devices.replicate(state)
        self.replicated_preprocess = self.devices.replicate(self.preprocess)
        splits = [split for split in (plan.data.train, plan.extra) if split is not None]
        self.feed = Feed(splits, self.devices, parts=plan.parts, kind=self.config.train.feed)
        self.saved_at = time.monotonic()

    def _train_epoch(self) -> None:
        progress, steps = self.progress, self.plan.order.steps
        epoch_end = min((len(progress.history) + 1) * steps, self.plan.total_steps)
        end = min(epoch_end, self.last_step)
        while True:
            stop = self._train_until(end)
            if progress.step == end:
                self._end_epoch(whole=end == epoch_end)
            else:
                self._save(self._variables())
            if stop:
                raise Interrupted(self.interrupts.received or signal.SIGTERM)
            if progress.step == end:
                return

    def _train_until(self, end: int) -> bool:
        """Train up to step `end`, or until a host wants to save. True if one wants to stop."""
        progress, plan = self.progress, self.plan
        started = self.clock.working
        epoch = len(progress.history)
        index, view = plan.order.epoch(epoch)
        pending: collections.deque[Any] = collections.deque()
        votes = np.zeros(2)

        def collect(leave: int) -> None:
            while len(pending) > leave:
                step, sums, new_votes = jax.device_get(pending.popleft())
                if not np.isfinite(sums).all():
                    raise self._divergence(step)
                progress.epoch_sums = np.add(progress.epoch_sums, sums).tolist()
                votes[:] += new_votes
                for listener in self.listeners:
                    listener.on_steps(step, self.last_step, self.clock.working)

        previous = None
        while progress.step < end and not votes.any():
            size, count = self._next_dispatch(end)
            if (size, count) != previous:  # it may compile, which must not hide the devices' time
                collect(leave=0)
                previous = size, count
            rows = progress.step - epoch * plan.order.steps + np.arange(count)
            self.state, *results = compile_steps(plan.method, size)(
                (self.feed.stack(index[rows], view[rows]), self._votes()),
                self.state,
                self.replicated_preprocess,
                np.int32(self.config.seed),
                np.int32(epoch),
                self._rates(progress.step + np.arange(count)).astype(np.float32),
            )
            progress.step += count
            pending.append((progress.step, *results))
            collect(leave=DISPATCHES_AHEAD)
        collect(leave=0)
        progress.epoch_seconds += self.clock.working - started
        return bool(votes[0])

    def _next_dispatch(self, end: int) -> tuple[int, int]:
        """The input size and the number of steps. Stacks are full or single: two programs."""
        step, sizes, total = self.progress.step, self.plan.sizes, self.plan.total_steps
        stage = step * len(sizes) // total
        room = min(end, math.ceil((stage + 1) * total / len(sizes))) - step
        stack = steps_per_dispatch(self.devices, self.plan.order.batch_size)
        return sizes[stage], stack if stack <= room else 1

    def _votes(self) -> np.ndarray:
        overdue = time.monotonic() - self.saved_at > 60 * self.config.log.checkpoint_minutes
        wishes = [self.interrupts.received is not None, overdue]
        return np.tile(np.array(wishes, np.int32), (len(self.devices.local), 1))

    def _rates(self, steps: np.ndarray) -> np.ndarray:
        schedule, total = self.config.schedule.to_dict(), self.plan.total_steps
        patience = schedule.pop("patience")
        rate = self.config.optimizer.learning_rate
        if schedule["name"] == "plateau":
            rate /= plateau_divisor(self.progress.history, self.config.train.select, patience)
        return rate * rate_factor(steps / total, step_share=1 / total, **schedule)

    def _end_epoch(self, *, whole: bool) -> None:
        progress, order = self.progress, self.plan.order
        variables = self._variables()
        images = (progress.step - len(progress.history) * order.steps) * order.batch_size
        training = metrics.means(progress.epoch_sums)
        validation = self._validate(variables) or dict.fromkeys(training)
        record: Epoch = {
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "learning_rate": float(self._rates(np.array(progress.step - 1))),
            **{f"train_{name}": value for name, value in training.items()},
            **{f"val_{name}": value for name, value in validation.items()},
            "images_per_second": images / progress.epoch_seconds,
        }
        if whole:
            progress.history.append(record)
            progress.epoch_sums, progress.epoch_seconds = [0.0] * 4, 0.0
        else:
            progress.partial = {**record, "partial": True}
        self._save(variables)
        if self.writes:
            self.folder.write_history(progress.scored)
        for listener in self.listeners:
            listener.on_epoch(progress.scored)

    def _variables(self) -> dict[str, Any]:
        """What prediction gets: averaged weights if there are any, and statistics to match."""
        state = self.state
        params = state.params if state.average is None else state.average
        variables = {"params": params, **state.model_state}
        if statistics := variables.get("batch_stats"):
            calibrate = compile_calibration(self.plan.method.model, self.devices)
            # Without gradients, a few training batches' worth fits wherever one does.
            fits = 4 * self.plan.order.batch_size // self.plan.parts
            size = min(CALIBRATION_BATCH, len(self.sample), max(fits, 16))
            for seen in range(len(self.sample) // size):
                rows = self.devices.split(seen * size + np.arange(size), fill=-1)
                shard = self.sample[rows], rows >= 0
                statistics = calibrate(shard, statistics, variables, np.float32(seen))
            variables["batch_stats"] = statistics
        if not _all_finite(variables):
            raise self._divergence(self.progress.step)
        return variables

    def _validate(self, variables: dict[str, Any]) -> dict[str, float] | None:
        if self.plan.data.val is None:
            return None
        model = self.plan.method.model.clone(axis_name=None)
        names = self.plan.data.class_names
        classifier = Classifier(self.config, names, model, variables, self.preprocess, self.devices)
        scores = classifier.score(self.plan.data.val, views="plain")
        if not math.isfinite(scores["loss"]):
            raise self._divergence(self.progress.step)
        return scores

    def _save(self, variables: dict[str, Any]) -> None:
        self.progress.train_seconds = self._seconds_before[0] + self.clock.working
        self.progress.compile_seconds = self._seconds_before[1] + self.clock.compiling
        if self.writes:
            self.checkpoints.save(state_io.pack(self.progress, variables, self.state))
        self.saved_at = time.monotonic()

    def _divergence(self, step: int) -> UserError:
        self.checkpoints.wait()
        kept = self.checkpoints.steps()
        return UserError(
            f"The loss stopped being finite by step {step}"
            + (f"; the checkpoint of step {kept[-1]} is kept.\n" if kept else ".\n")
            + f"Lower optimizer.learning_rate (now {self.config.optimizer.learning_rate:g}), "
            "or set schedule.warmup=0.05, optimizer.clip_norm=1 or precision=float32."
        )


def steps_per_dispatch(devices: parallel.Devices, batch_size: int) -> int:
    if devices.platform == "cpu":
        return 1
    return int(np.clip(IMAGES_PER_ACCELERATOR_DISPATCH * len(devices) // batch_size, 1, 16))


_all_finite = jax.jit(all_finite)
