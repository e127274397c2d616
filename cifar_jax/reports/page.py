"""A run's report.html: gathers what each section shows. run.html lays it out."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.config import flatten
from cifar_jax.data import Split
from cifar_jax.data.loading import load_own
from cifar_jax.errors import UserError
from cifar_jax.inference.evaluation import Evaluation, evaluate
from cifar_jax.inference.held_out import held_out
from cifar_jax.inference.run import Run
from cifar_jax.metrics import proportion_interval
from cifar_jax.reports import answers, classes, comparison, epochs, pictures
from cifar_jax.reports.answers import Scored
from cifar_jax.reports.curves import Series, draw_curves
from cifar_jax.reports.document import Document
from cifar_jax.reports.tiles import strip_png
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import trained_epochs

logger = logging.getLogger(__name__)

MOST_OCCLUDED = 9


def write_report(
    run: Run,
    *,
    full: bool,
    data: Any = None,
    occlusion: bool = False,
    output: Path | None = None,
    evaluation: Evaluation | None = None,
) -> Path:
    """Write the page of a run, or of its folds or seeds, and return its path.

    Args:
        run: As loaded from one folder.
        full: Also draw what takes time. Without it, this is the report that ends training.
        data: The run's arrays, the place where its data lies now, or other labelled images.
        occlusion: Show what the net relied on in its worst mistakes.
        output: The page; by default report.html in the run's folder.
        evaluation: The run's answers on one split. If they are at hand, it is not scored again.
    """
    (folder,) = run.folders
    config, is_group = folder.config(), bool(folder.members())
    has_folds = is_group and bool(config.data.folds) and config.data.fold is None
    named = str(data) if isinstance(data, str | Path) else None
    if is_group and (occlusion or (named and not has_folds)):
        raise UserError(
            f"{'--occlusion' if occlusion else '--data'} is for a single run. "
            f"Name one, such as {run.member_folders[0].path}."
        )
    document = Document.of(folder, output)
    content = comparison.content(document, [folder]) if is_group else _records(document, folder)
    content.update(class_names=run.class_names, data=named, data_error=None, full=full)

    scored = Scored.of(evaluation) if evaluation else None
    if not scored and data is None:
        scored = _still_valid(Scored.kept(folder), run)
    has_scores = any(run.summary.get(f"{split}_accuracy") is not None for split in ("val", "test"))
    if not scored and (full or has_scores) and (has_folds or not is_group):
        try:
            scored = Scored.of(evaluate(run, data, "val" if has_folds else None))
        except UserError as error:
            if named:
                raise
            logger.warning("The report lacks the figures that need the run's data. %s", error)
            scored, content["data_error"] = Scored.kept(folder), str(error)
    if scored:
        content["answers"] = answers.sections(
            document, scored, run.class_names, out_of_fold=has_folds
        )
        if occlusion:
            content["occluded"] = _occluded(document, run, scored)
        if full and not is_group and not content["data_error"]:
            content.update(_slow_sections(document, run, scored, data))
        if not full:
            scored.keep(folder)
    document.write("comparison.html" if is_group else "run.html", **content)
    return document.path


def _records(document: Document, folder: RunFolder) -> dict[str, Any]:
    """What the run folder tells by itself."""
    config, history, summary = folder.config(), folder.history(), folder.summary()
    series, results = Series(history, config.train.select), comparison.results(folder)
    intervals = {
        name: proportion_interval(results[name] * count, count)
        for name in ("val_top5_accuracy", "test_top5_accuracy")
        if results[name] is not None and (count := summary.get(f"{name.split('_')[0]}_count"))
    }
    return {
        "title": folder.path.resolve().name,
        "results": results,
        "summary": {**summary, **{f"{name}_interval": pair for name, pair in intervals.items()}},
        "views": summary.get("views", config.predict.views),
        "cut_short": bool(history and history[-1].get("partial")),
        "curves": document.add("curves", draw_curves([series]))
        if trained_epochs(history)
        else None,
        "only_head": bool(history) and not trained_epochs(history),
        "settings": flatten(config),
        "versions": folder.record()["versions"],
    }


def _still_valid(kept: Scored | None, run: Run) -> Scored | None:
    """The answers from the end of training, if the data can be read and is as it was then."""
    if not kept:
        return None
    folder = run.member_folders[0]
    try:
        data = load_own(run.config.data.source, folder.decoding(), run.config.data)
    except UserError:
        return None
    names = {name for split in data.splits.values() for name in split.names()}
    same_pictures = data.fingerprint == folder.record()["fingerprints"]["data.source"]
    return kept if same_pictures and names.issuperset(kept.names) else None


def _occluded(document: Document, run: Run, scored: Scored) -> list[dict[str, Any]]:
    first, outcomes = scored.worst[:MOST_OCCLUDED], scored.outcomes
    logger.info("Hiding patches of %d mistakes.", len(first))
    both = np.stack([outcomes.predicted[first], outcomes.labels[first]], -1)
    strips = pictures.occlusion_views(run.nets[0], scored.pixels[: len(first)], both)
    return answers.captioned(document, "occlusion", scored, strips)


def _slow_sections(document: Document, run: Run, scored: Scored, data: Any) -> dict[str, Any]:
    net, outcomes = run.nets[0], scored.outcomes
    scores = classes.class_scores(outcomes.labels, outcomes.predicted, len(run.classes))
    name, images = _first_split(run, data, "val", scored.split)
    kept = epochs.sections(document, net, run.folders[0], images, classes.drawn_classes(scores))
    content: dict[str, Any] = {"epochs": {**kept, "split": answers.SPLIT_WORDS[name]}}
    if run.config.train.epochs:  # a head alone is fitted without augmentation
        train = _first_split(run, data, "train", name)[1]
        rows = pictures.input_rows(net, run.config.augment, train).items()
        content["inputs"] = [document.add(f"inputs-{kind}", strip_png(row)) for kind, row in rows]
    return content


def _first_split(run: Run, data: Any, wanted: str, known: str) -> tuple[str, Split]:
    """The split `wanted` and its name or, if the data has none, one that is `known` to exist."""
    try:
        found = held_out(run.member_folders, run.classes, data, wanted)
    except UserError:
        found = held_out(run.member_folders, run.classes, data, known)
    (images,) = found.splits.values()
    return found.name, images
