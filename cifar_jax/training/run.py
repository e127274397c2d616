"""`train`: one run, or its folds and seeds, from a config to a summary and a report."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from cifar_jax import parallel
from cifar_jax.config import resolve
from cifar_jax.config.recipes import anchor_paths
from cifar_jax.errors import UserError
from cifar_jax.inference.evaluation import Evaluation
from cifar_jax.inference.run import Run, load
from cifar_jax.parallel import Devices
from cifar_jax.progress import TrainingDisplay, show_logs
from cifar_jax.reports.live import CurvesListener, TensorBoardListener
from cifar_jax.runs.checkpoints import Checkpoints
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import Listener
from cifar_jax.training import summaries
from cifar_jax.training.loop import Trainer
from cifar_jax.training.setup import Plan, load_parent, make_plan

logger = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | Path, *, overwrite: bool = False) -> Run:
    """Train in `workdir`, or resume there, and return the run with its best weights.

    `overwrite` deletes the run that the folder holds, once the new one's data has loaded.
    """
    config = resolve(config)
    anchor_paths(config)
    devices = Devices.select(config.devices)
    show_logs(quiet=parallel.host_index() > 0)
    logger.info("Devices: %s, in %s", devices, devices.dtype(config.precision))
    parallel.warn_of_unused_gpu()
    with _memory_advice(config):
        return _train(config, RunFolder(workdir), devices, overwrite)


def _train(config: ConfigDict, folder: RunFolder, devices: Devices, overwrite: bool) -> Run:
    if config.init_from and Path(config.init_from).is_relative_to(folder.path.resolve()):
        raise UserError(f"init_from lies in {folder.path} itself. Use another --workdir.")
    plan = make_plan(config, devices)
    members = _members(config)
    resumes = not overwrite and any(Checkpoints(f.path, "loss").steps() for f in folder.leaves())
    parent = None if resumes else load_parent(plan)

    with contextlib.ExitStack() as claimed:

        def claim() -> None:
            claimed.enter_context(folder.locked())
            folder.claim(config, plan.data.class_names, plan.fingerprints, overwrite=overwrite)

        parallel.on_first_host(claim)
        summarise: Callable[[Run], tuple[dict[str, Any], Evaluation | None]]
        if members:
            for name, member in members.items():
                _train(member, RunFolder(folder.path / name), devices, overwrite=False)
            summarise = functools.partial(summaries.of_group, config, list(members))
        else:
            _announce(plan, folder)
            with _listeners(config, folder) as listeners:
                progress = Trainer(plan, folder, parent, listeners).run()
            summarise = functools.partial(summaries.of_run, plan, progress)
        parallel.sum_over_hosts(0)  # the first host has finished saving
        run = load(folder.path, model=config.model.name, devices=config.devices)

        def conclude() -> None:
            evaluation = None
            if members or not folder.summary():
                folder.forget_ending()  # such as a report of the run while it was live
                summary, evaluation = summarise(run)
                folder.write_summary(summary)
            if config.log.report and not (folder.path / "report.html").exists():
                from cifar_jax.reports.page import write_report

                logger.info("Report: %s", write_report(run, full=False, evaluation=evaluation))

        parallel.on_first_host(conclude)
    return run


def _members(config: ConfigDict) -> dict[str, ConfigDict]:
    """The ordinary runs that a config stands for, by folder name; none if it is one itself."""
    members = {}
    if config.seeds > 1:
        for seed in range(config.seed, config.seed + config.seeds):
            member = members[f"seed-{seed}"] = resolve(config)
            member.seed, member.seeds = seed, 1
    elif config.data.fold is None:
        for fold in range(config.data.folds):
            member = members[f"fold-{fold}"] = resolve(config)
            member.data.fold = fold
    return members


def _announce(plan: Plan, folder: RunFolder) -> None:
    config, data = plan.config, plan.data
    counts = [f"{len(getattr(data, name) or ()):,} {name}" for name in ("train", "val", "test")]
    side, classes = config.data.image_size, len(data.class_names)
    logger.info(
        "Data: %s: %s; %d classes, %dx%d",
        config.data.source,
        ", ".join(counts),
        classes,
        side,
        side,
    )
    logger.info("Model: %s, %s parameters", config.model.name, f"{plan.parameters:,}")
    logger.info(
        "Run: %s, up to %s steps of %d images",
        folder.path,
        f"{plan.total_steps:,}",
        plan.order.batch_size,
    )


@contextlib.contextmanager
def _listeners(config: ConfigDict, folder: RunFolder) -> Iterator[list[Listener]]:
    listeners: list[Listener] = []
    if parallel.host_index() == 0:
        listeners.append(TrainingDisplay())
        if config.log.tensorboard:
            listeners.append(TensorBoardListener(folder.path))
        if config.log.report:
            listeners.append(CurvesListener(folder.path))
    try:
        yield listeners
    finally:
        for listener in listeners:
            listener.close()


@contextlib.contextmanager
def _memory_advice(config: ConfigDict) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
        if not exhausted and not isinstance(error, MemoryError):
            raise
        raise UserError(
            f"Out of memory. Lower train.batch_size (now {config.train.batch_size}), or keep it "
            f"and set train.accumulate={2 * config.train.accumulate}; train.feed=streaming keeps "
            "the data off the device. A lower data.image_size helps too."
        ) from error
