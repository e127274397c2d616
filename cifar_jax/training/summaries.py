"""What summary.json holds. The test set is scored here, after every choice has been made."""

import math
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cifar_jax.inference.evaluation import Evaluation, evaluate, evaluate_split
from cifar_jax.inference.run import Run, load
from cifar_jax.runs.checkpoints import Progress
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import best_epoch
from cifar_jax.training.setup import Plan

GROUP_SCORES = ("val_accuracy", "test_accuracy", "test_accuracy_plain", "train_seconds")


def of_run(plan: Plan, progress: Progress, run: Run) -> tuple[dict[str, Any], Evaluation | None]:
    """The summary, and the evaluation behind it, which the report shows too."""
    config, data = plan.config, plan.data
    best = best_epoch(progress.scored, config.train.select) if progress.scored else {}
    evaluation = None
    viewed: dict[str, float] = {}
    plain = viewed
    if data.test is not None:
        evaluation = evaluate_split(run, "test", data.test)
        viewed = plain = evaluation.scores
        if config.predict.views != "plain":
            single = load(run.folders[0].path, views="plain", model=config.model.name)
            plain = evaluate_split(single, "test", data.test).scores
    elif data.val is not None and config.log.report:
        evaluation = evaluate_split(run, "val", data.val)
    summary = {
        "best_epoch": best.get("epoch"),
        "val_accuracy": best.get("val_accuracy"),
        "test_accuracy": viewed.get("accuracy"),
        "test_accuracy_plain": plain.get("accuracy"),
        "test_top5_accuracy": viewed.get("top5_accuracy"),
        "train_seconds": progress.train_seconds,
        "compile_seconds": progress.compile_seconds,
        "epochs": len(progress.history),
        "step": progress.step,
        "parameters": plan.parameters,
        "devices": str(plan.method.devices),
        "precision": np.dtype(plan.method.model.dtype).name,
    }
    return summary, evaluation


def of_group(config: ConfigDict, names: list[str], run: Run) -> tuple[dict[str, Any], None]:
    """Each score's mean over the folds or seeds, with its deviation and standard error."""
    members = {name: RunFolder(run.folders[0].path / name).summary() for name in names}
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
        summary["out_of_fold_accuracy"] = evaluate(run, split="val").scores["accuracy"]
    summary["compile_seconds"] = sum(member["compile_seconds"] for member in members.values())
    return {**summary, "members": members}, None
