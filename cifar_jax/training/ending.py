"""After training: the summary and the report, of one run or of its folds and seeds."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from cifar_jax import models, parallel
from cifar_jax.inference.evaluation import Evaluation
from cifar_jax.inference.run import Run, load
from cifar_jax.runs.checkpoints import Progress
from cifar_jax.runs.history import best_epoch
from cifar_jax.training import summaries
from cifar_jax.training.groups import Job
from cifar_jax.training.head import with_cached_features
from cifar_jax.training.setup import Plan

logger = logging.getLogger(__name__)

Summarise = Callable[[Run], tuple[dict[str, Any], Evaluation | None]]


def end_run(job: Job, plan: Plan, progress: Progress, arrays: Any) -> Run:
    best = best_epoch(progress.scored, plan.config.train.select) if progress.scored else {}
    facts = {
        "best_epoch": best.get("epoch"),
        "train_seconds": progress.train_seconds,
        "compile_seconds": progress.compile_seconds,
        "epochs": progress.history[-1]["epoch"] if progress.history else 0,
        "step": progress.step,
        "parameters": plan.parameters,
        "devices": str(plan.devices),
        "precision": np.dtype(plan.model.dtype).name,
    }

    def summarise(run: Run) -> tuple[dict[str, Any], Evaluation | None]:
        return summaries.of_run(run, val=plan.data.val, test=plan.data.test, facts=facts)

    return _end(job, arrays, summarise, is_summarised=bool(job.folder.summary()))


def end_group(job: Job, arrays: Any) -> Run:
    members = {member.folder.path.name: member.folder.summary() for member in job.members}

    def summarise(run: Run) -> tuple[dict[str, Any], Evaluation | None]:
        return summaries.of_group(job.config, list(members), run, arrays)

    return _end(
        job, arrays, summarise, is_summarised=job.folder.summary().get("members") == members
    )


def _end(job: Job, arrays: Any, summarise: Summarise, *, is_summarised: bool) -> Run:
    config, folder = job.config, job.folder
    parallel.sum_over_hosts(0)  # the first host has finished saving
    run = load(folder.path, model=models.named_code(config.model), devices=config.devices)

    def conclude() -> None:
        scored, evaluation = _skipping_backbones(run), None
        if not is_summarised:
            folder.forget_ending()  # such as a report of the run while it was live
            summary, evaluation = summarise(scored)
            folder.write_summary(summary)
        if config.log.report and not (folder.path / "report.html").exists():
            from cifar_jax.reports.page import write_report

            page = write_report(
                scored.recalibrated(), full=False, evaluation=evaluation, data=arrays
            )
            logger.info("Report: %s", page)

    parallel.on_first_host(conclude)
    return run.recalibrated()


def _skipping_backbones(run: Run) -> Run:
    """The same run, in which nets that have only had their head fitted skip their backbone."""
    members = []
    for member, net, folder in zip(run.members, run.nets, run.member_folders, strict=True):
        history = folder.history()
        is_frozen = history and best_epoch(history, run.config.train.select)["step"] == 0
        members.append(member._replace(backend=with_cached_features(net)) if is_frozen else member)
    return dataclasses.replace(run, members=tuple(members))
