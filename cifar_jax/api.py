"""`train`: one run, or its folds and seeds, from a config to a summary and a report."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from cifar_jax import console, parallel
from cifar_jax.checkpoints import Checkpoints, Progress
from cifar_jax.config import input_size, resolve
from cifar_jax.errors import UserError
from cifar_jax.evaluation import evaluate
from cifar_jax.history import Listener, best_epoch
from cifar_jax.inference import Run, load
from cifar_jax.parallel import Devices
from cifar_jax.recipes import anchor_paths
from cifar_jax.runs import RunFolder
from cifar_jax.training.loop import Trainer
from cifar_jax.training.setup import Plan, load_parent, make_plan, variable_shapes

logger = logging.getLogger(__name__)

GROUP_SCORES = ("val_accuracy", "test_accuracy", "test_accuracy_plain", "train_seconds")


def train(config: ConfigDict, workdir: str | Path, *, overwrite: bool = False) -> Run:
    """Train in `workdir`, or resume there, and return the run with its best weights.

    `overwrite` deletes the run that the folder holds, once the new one's data has loaded.
    """
    config = resolve(config)
    anchor_paths(config)
    devices = Devices.select(config.devices)
    console.show_logs(quiet=parallel.host_index() > 0)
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
        if members:
            runs = [
                _train(c, RunFolder(folder.path / n), devices, False) for n, c in members.items()
            ]
            run = load(folder.path, model=config.model.name)
            summary = _group_summary(config, dict(zip(members, runs, strict=True)), run)
        else:
            _announce(plan, folder)
            with _listeners(config, folder) as listeners:
                progress = Trainer(plan, folder, parent, listeners).run()
            run = load(folder.path, model=config.model.name)
            summary = folder.summary()
            if summary.get("step") != progress.step:
                summary = _summary(plan, progress, run)
        parallel.on_first_host(lambda: _conclude(config, folder, run, summary))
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
    logger.info("Model: %s, %s parameters", config.model.name, f"{_parameters(plan):,}")
    logger.info(
        "Run: %s, up to %s steps of %d images",
        folder.path,
        f"{plan.total_steps:,}",
        plan.order.batch_size,
    )


def _parameters(plan: Plan) -> int:
    shapes = variable_shapes(plan.method.model, input_size(plan.config))
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes["params"]))


@contextlib.contextmanager
def _listeners(config: ConfigDict, folder: RunFolder) -> Iterator[list[Listener]]:
    listeners: list[Listener] = []
    if parallel.host_index() == 0:
        listeners.append(console.TrainingDisplay())
    try:
        yield listeners
    finally:
        for listener in listeners:
            listener.close()


def _summary(plan: Plan, progress: Progress, run: Run) -> dict[str, Any]:
    """The test set is scored here, after every choice has been made."""
    config, test = plan.config, plan.data.test
    best = best_epoch(progress.scored, config.train.select) if progress.scored else {}
    viewed = plain = {}
    if test is not None:
        viewed = plain = run.members[0].score(test)
        if config.predict.views != "plain":
            plain = run.members[0].score(test, views="plain")
    return {
        "best_epoch": best.get("epoch"),
        "val_accuracy": best.get("val_accuracy"),
        "test_accuracy": viewed.get("accuracy"),
        "test_accuracy_plain": plain.get("accuracy"),
        "test_top5_accuracy": viewed.get("top5_accuracy"),
        "train_seconds": progress.train_seconds,
        "compile_seconds": progress.compile_seconds,
        "epochs": len(progress.history),
        "step": progress.step,
        "parameters": _parameters(plan),
        "devices": str(plan.method.devices),
        "precision": np.dtype(plan.method.model.dtype).name,
    }


def _group_summary(config: ConfigDict, runs: dict[str, Run], ensemble: Run) -> dict[str, Any]:
    """Each score's mean over the members, with its standard deviation and standard error."""
    members = {name: run.summary for name, run in runs.items()}
    summary: dict[str, Any] = {}
    for score in GROUP_SCORES:
        values = [member[score] for member in members.values()]
        summary[score] = None
        if None not in values:
            deviation = float(np.std(values, ddof=1))
            summary[score] = float(np.mean(values))
            summary[f"{score}_std"] = deviation
            summary[f"{score}_sem"] = deviation / math.sqrt(len(values))
    if config.seeds == 1:
        summary["out_of_fold_accuracy"] = evaluate(ensemble, split="val").scores["accuracy"]
    summary["compile_seconds"] = sum(member["compile_seconds"] for member in members.values())
    return {**summary, "members": members}


def _conclude(config: ConfigDict, folder: RunFolder, run: Run, summary: dict[str, Any]) -> None:
    folder.write_summary(summary)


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
            "the data off the device."
        ) from error
