"""A run's report.html: gathers what each section shows. run.html lays it out."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.config import flatten
from cifar_jax.data import Split
from cifar_jax.data.splits import stratified_sample
from cifar_jax.errors import UserError
from cifar_jax.inference.classifier import Classifier, chunk_size, chunks
from cifar_jax.inference.evaluation import Evaluation, default_split, evaluate, load_split
from cifar_jax.inference.run import Run
from cifar_jax.reports import classes, embedding, pictures
from cifar_jax.reports.comparison import results, write_comparison
from cifar_jax.reports.curves import Series, draw_curves
from cifar_jax.reports.document import Document
from cifar_jax.reports.drawing import class_labels, pixels_png
from cifar_jax.runs.checkpoints import Checkpoints
from cifar_jax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}
MOST_MISTAKES = 21
MOST_OCCLUDED = 9
MOST_IMAGES_PER_EPOCH = 2000
MOST_EMBEDDED = 1000


def write_report(
    run: Run,
    *,
    full: bool,
    data: str | None = None,
    occlusion: bool = False,
    output: Path | None = None,
    evaluation: Evaluation | None = None,
) -> Path:
    """Write a run's page, or the comparison of several, and return its path.

    Args:
        run: One run, one with folds or seeds inside, or several.
        full: Also draw what takes time. Otherwise the net is not run at all.
        data: Where the run's data lies now, or other labelled images.
        occlusion: Show what the net relied on in its worst mistakes.
        output: The page; by default report.html in the run's folder, or comparison.html.
        evaluation: The run's answers on one split, if they are known already.
    """
    folder = run.member_folders[0]
    if len(run.folders) > 1 or run.folders[0].path != folder.path:
        if occlusion or data:
            raise UserError(
                f"--occlusion and --data are for a single run. Name one, such as {folder.path}."
            )
        return write_comparison(run.folders, output)

    document = Document(folder.path / "report.html", folder.path / "figures")
    if output is not None:
        document = Document.at(Path(output))
    sections = _Sections(run, document, data)
    content = sections.records()
    try:
        split = evaluation.split if evaluation else default_split(run, data)
        images = load_split(run, split, data)
    except UserError as error:
        if data:
            raise
        logger.warning("The report has only the curves and settings. %s", error)
        document.write("run.html", **content, full=full, data_error=str(error))
        return document.path

    if evaluation is None and (full or occlusion):
        logger.info("Scoring %s %s images.", f"{len(images):,}", SPLIT_WORDS[split])
        evaluation = evaluate(run, data, split)
    if evaluation:
        content["answers"] = sections.answers(evaluation, images, occlusion)
        if full:
            content["epochs"] = sections.kept_epochs(evaluation, images)
    if full:
        content["inputs"] = sections.inputs(images)
    document.write("run.html", **content, full=full, data_error=None)
    document.remove_stale_figures()
    return document.path


@dataclasses.dataclass
class _Sections:
    run: Run
    document: Document
    data: str | None

    @property
    def net(self) -> Classifier:
        return self.run.members[0]

    @property
    def folder(self) -> RunFolder:
        return self.run.member_folders[0]

    def records(self) -> dict[str, Any]:
        """What the run folder tells by itself."""
        config, history = self.folder.config(), self.folder.history()
        series = Series(history, config.train.select)
        return {
            "title": self.folder.path.resolve().name,
            "class_names": self.run.class_names,
            "results": results(self.folder),
            "summary": self.folder.summary(),
            "cut_short": bool(history and history[-1].get("partial")),
            "curves": self.document.add("curves", draw_curves([series])) if history else None,
            "settings": flatten(config),
            "versions": self.folder.record()["versions"],
            "data": self.data,
        }

    def answers(self, evaluation: Evaluation, images: Split, occlusion: bool) -> dict[str, Any]:
        labels, predicted = evaluation.labels, evaluation.probabilities.argmax(-1)
        scores, drawn = self._class_scores(evaluation)
        word = SPLIT_WORDS[evaluation.split]
        worst = pictures.worst_mistakes(evaluation, MOST_MISTAKES)

        def captioned(kind: str, tiles: np.ndarray) -> list[dict[str, Any]]:
            return [
                {
                    "image": self.document.add(
                        f"{kind}-{rank:02}", pixels_png(pictures.strip(row))
                    ),
                    "name": evaluation.names[i],
                    "true": labels[i],
                    "predicted": predicted[i],
                    "probability": evaluation.probabilities[i].max(),
                }
                for rank, (i, row) in enumerate(zip(worst, tiles, strict=False), start=1)
            ]

        occluded = []
        if occlusion and len(worst):
            first = worst[:MOST_OCCLUDED]
            logger.info("Hiding patches of %d mistakes.", len(first))
            both = np.stack([predicted[first], labels[first]], -1)
            views = pictures.occlusion_views(self.net, images.take(first), both)
            occluded = captioned("occlusion", views)
        title = f"{word.capitalize()} images"
        return {
            "split": word,
            "scores": evaluation.scores,
            "confusion": self._confusion(evaluation.split, title, labels, predicted, drawn),
            "drawn": len(drawn),
            "pairs": classes.commonest_confusions(labels, predicted),
            "classes": scores,
            "wrong": int((labels != predicted).sum()),
            "mistakes": captioned("mistake", images.take(worst)[:, None]),
            "occluded": occluded,
        }

    def kept_epochs(self, evaluation: Evaluation, images: Split) -> dict[str, Any]:
        """Confusion matrices and t-SNE of kept weights, on validation images if there are any."""
        val = self._split("val")
        word = SPLIT_WORDS["val" if val else evaluation.split]
        drawn = self._class_scores(evaluation)[1]
        sample = _sample(val or images, drawn, MOST_IMAGES_PER_EPOCH)
        embedded = _sample(sample, drawn, MOST_EMBEDDED)
        checkpoints = Checkpoints(self.folder.path, self.net.config.train.select)
        kept = checkpoints.kept_epochs() if len(sample) else []
        confusions, maps = [], []
        for epoch, net in self._nets(checkpoints, kept):
            logger.info("Drawing epoch %d.", epoch)
            name = f"epoch-{epoch:03}"
            predicted = np.concatenate(
                [net.view_probabilities(x, "plain")[0][0].argmax(-1) for x in _pixels(sample)]
            )
            title = f"Epoch {epoch}: {np.mean(predicted == sample.labels):.1%} right"
            confusions.append(self._confusion(name, title, sample.labels, predicted, drawn))
            if epoch in start_middle_end(kept) and len(embedded) >= embedding.LEAST_IMAGES:
                maps += self._map(name, f"Epoch {epoch}", net, embedded)
        return {
            "split": word,
            "count": len(sample),
            "embedded": len(embedded),
            "confusions": confusions,
            "maps": maps,
        }

    def inputs(self, fallback: Split) -> list[str]:
        rows = pictures.input_rows(self.net, self._split("train") or fallback)
        names = ("original", "augmented-1", "augmented-2", "preprocessed")
        return [
            self.document.add(f"inputs-{name}", pixels_png(pictures.strip(row)))
            for name, row in zip(names, rows, strict=True)
        ]

    def _nets(
        self, checkpoints: Checkpoints, epochs: list[int]
    ) -> Iterator[tuple[int, Classifier]]:
        for epoch in epochs:
            try:
                variables = checkpoints.weights(epoch)
            except UserError as error:  # a live run thins its checkpoints meanwhile
                logger.warning("Leaving out epoch %d. %s", epoch, error)
                continue
            yield epoch, dataclasses.replace(self.net, variables=variables)

    def _map(self, name: str, title: str, net: Classifier, sample: Split) -> list[str]:
        try:
            points = embedding.embed(np.concatenate([net.features(x) for x in _pixels(sample)]))
        except UserError as error:  # a user's model may have no head to take features from
            logger.warning("Leaving out t-SNE. %s", error)
            return []
        png = embedding.draw_embedding(points, sample.labels, class_labels(net.class_names), title)
        return [self.document.add(f"tsne-{name}", png)]

    def _confusion(
        self, name: str, title: str, labels: np.ndarray, predicted: np.ndarray, drawn: np.ndarray
    ) -> str:
        names = class_labels(self.net.class_names)
        shares = classes.confusion_shares(labels, predicted, drawn)
        png = classes.draw_confusion(shares, [names[number] for number in drawn], title)
        return self.document.add(f"confusion-{name}", png)

    def _class_scores(self, evaluation: Evaluation) -> tuple[list[classes.ClassScore], np.ndarray]:
        predicted = evaluation.probabilities.argmax(-1)
        scores = classes.class_scores(evaluation.labels, predicted, len(self.net.class_names))
        return scores, classes.drawn_classes(scores)

    def _split(self, name: str) -> Split | None:
        try:
            return load_split(self.run, name, self.data)
        except UserError:  # the data has loaded before, so there is just no such split
            return None


def start_middle_end(epochs: list[int]) -> set[int]:
    halfway = (epochs[0] + epochs[-1]) / 2
    return {epochs[0], min(epochs, key=lambda epoch: abs(epoch - halfway)), epochs[-1]}


def _sample(split: Split, drawn: np.ndarray, most: int) -> Split:
    split = split.subset(np.flatnonzero(np.isin(split.labels, drawn)))
    return split.subset(stratified_sample(split.labels, most)) if len(split) > most else split


def _pixels(split: Split) -> Iterator[np.ndarray]:
    return map(split.take, chunks(len(split), chunk_size(split.image_size)))
