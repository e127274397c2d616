"""What summary.json holds. The test set is scored here, after every choice has been made."""

import dataclasses
import logging
import math
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cifar_jax.data import Split
from cifar_jax.inference import calibration
from cifar_jax.inference.ensemble import Views
from cifar_jax.inference.evaluation import Evaluation, evaluate, evaluate_split
from cifar_jax.inference.loading import recipe_views
from cifar_jax.inference.run import Run
from cifar_jax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

HEADLINE_SCORES = ("accuracy", "mean_class_recall", "calibration_error")
GROUP_SCORES = (
    *(f"{split}_{score}" for split in ("val", "test") for score in HEADLINE_SCORES),
    "test_accuracy_plain",
    "train_seconds",
)

Summary = dict[str, Any]


def of_run(
    run: Run, *, val: Split | None, test: Split | None, facts: Summary
) -> tuple[Summary, Evaluation | None]:
    """Calibrate a run that has finished training, and score it as `evaluate` will.

    Gives the summary, which ends with `facts`, and the evaluation that the report shows.
    """
    run = _calibrate(run, val)
    (member,) = run.members
    on_val = evaluate_split(run, "val", val) if val else None
    on_test = plain = evaluate_split(run, "test", test) if test else None
    if test and str(member.views) != "plain":
        plain = evaluate_split(Run.of(member.backend), "test", test)
    summary = {
        **_headlines("val", on_val),
        **_headlines("test", on_test),
        "test_accuracy_plain": plain and plain.scores["accuracy"],
        "test_top5_accuracy": on_test and on_test.scores["top5_accuracy"],
        "views": str(member.views),
        "temperature": run.temperature,
    }
    return {**summary, **facts}, on_test or on_val


def of_group(
    config: ConfigDict, names: list[str], run: Run, data: Any = None
) -> tuple[Summary, Evaluation | None]:
    """Each score's mean over the folds or seeds, and for folds the evaluation out of fold.

    `data` is what `evaluate` takes, for a run that was trained on arrays.
    """
    members = {name: RunFolder(run.folders[0].path / name).summary() for name in names}
    summary: Summary = {}
    for score in GROUP_SCORES:
        values = [member.get(score) for member in members.values()]
        summary.update({score: None} if None in values else _spread(score, values))
    out_of_fold = None
    if config.seeds == 1 and any(m["val_accuracy"] is not None for m in members.values()):
        out_of_fold = evaluate(run, data, "val")
        summary.update(_headlines("out_of_fold", out_of_fold))
    summary["compile_seconds"] = sum(member["compile_seconds"] for member in members.values())
    return {**summary, "members": members}, out_of_fold


def _calibrate(run: Run, val: Split | None) -> Run:
    """Choose the views and fit the temperature on `val`, and keep both in the run's folder."""
    net = dataclasses.replace(run.single("temperature"), temperature=1.0)
    settings = run.config.predict
    views, temperature = recipe_views(run.config), 1.0
    reason = "training never showed the others"
    choose = settings.choose_views and str(views) != "plain"
    if val and (choose or settings.calibrate):
        answers, labels = calibration.held_out_answers(net, views, val)
        if choose:
            tried = views
            views, answers = calibration.choose_views(net, views, answers, labels, run.combine)
            reason = reason if views == tried else "the others lower the validation accuracy"
        if settings.calibrate:
            temperature = calibration.fit_temperature(answers, labels, run.combine)
    if str(views) != str(Views(settings.views)):
        logger.info("Views: %s rather than %s, since %s.", views, settings.views, reason)
    weights = calibration.fingerprint(net.variables)
    fitted = calibration.Calibration(views.name, views.mirrored, temperature, weights)
    fitted.save(run.member_folders[0].path)
    return run.recalibrated()


def _headlines(prefix: str, evaluation: Evaluation | None) -> Summary:
    summary: Summary = {}
    for score in HEADLINE_SCORES:
        summary[f"{prefix}_{score}"] = evaluation and evaluation.scores[score]
        summary[f"{prefix}_{score}_interval"] = evaluation and list(evaluation.intervals[score])
    return {**summary, f"{prefix}_count": evaluation and evaluation.scores["count"]}


def _spread(score: str, values: list[Any]) -> Summary:
    deviation = float(np.std(values, ddof=1))
    return {
        score: float(np.mean(values)),
        f"{score}_std": deviation,
        f"{score}_sem": deviation / math.sqrt(len(values)),
    }
