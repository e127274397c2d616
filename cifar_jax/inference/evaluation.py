"""Score a run or an ensemble on labelled images."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from cifar_jax import metrics
from cifar_jax.config import split_settings
from cifar_jax.data import Dataset, Split, load_dataset, split_dataset
from cifar_jax.errors import UserError
from cifar_jax.inference.run import Run, match_classes
from cifar_jax.progress import Meter

SPLITS = ("test", "val", "train")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    split: str
    names: list[str]
    labels: np.ndarray  # [N], into the run's class names
    probabilities: np.ndarray  # [N, C]

    @property
    def scores(self) -> dict[str, float]:
        return metrics.scores(self.probabilities, self.labels)


def evaluate(run: Run, data: str | None = None, split: str | None = None) -> Evaluation:
    """Score on the run's own data or another source; by default on its test split, if it has one.

    On the validation split, each image of a k-fold run is scored by the fold that held it out.
    """
    name = split or default_split(run, data)
    groups = _by_held_out_images(run, data) if name == "val" else [run]
    parts = [
        evaluate_split(group, name, *(load_split(group, name, data, s) for s in group.image_sizes))
        for group in groups
    ]
    return Evaluation(
        name,
        [image for part in parts for image in part.names],
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.probabilities for part in parts]),
    )


def evaluate_split(run: Run, name: str, *sized: Split) -> Evaluation:
    """Score images that are at hand: one split, loaded at each of the run's image sizes."""
    chunks = run.predict_splits({split.image_size: split for split in sized})
    probabilities = np.concatenate(list(metered(chunks, len(sized[0]))))
    return Evaluation(name, sized[0].names(), sized[0].labels, probabilities)


def default_split(run: Run, data: str | None = None) -> str:
    """The first of test, val and train that the data has. A plain folder of classes is `train`."""
    dataset = _dataset(run, data, run.image_sizes[0])
    return next(name for name in SPLITS if getattr(dataset, name) is not None)


def load_split(run: Run, name: str, data: str | None = None, size: int | None = None) -> Split:
    """A split's labelled images, as the run's first member divided them, in the run's classes."""
    if name not in SPLITS:
        raise UserError(f"There is no split {name}. Choose from: {', '.join(SPLITS)}.")
    dataset = _dataset(run, data, size or run.members[0].image_size)
    if getattr(dataset, name) is None:
        present = [other for other in SPLITS if getattr(dataset, other) is not None]
        raise UserError(
            f"{data or run.config.data.source} has no {name} split for this run. "
            f"Use --split={present[0]}, or other --data."
        )
    split = match_classes(getattr(dataset, name), dataset.class_names, run.class_names)
    return split.subset(np.flatnonzero(split.labels >= 0))


def metered(chunks: Iterable[np.ndarray], total: int) -> Iterator[np.ndarray]:
    """Pass chunks of per-image results through, showing progress."""
    meter, done = Meter("images"), 0
    try:
        for chunk in chunks:
            done += len(chunk)
            meter.update(done, total, time.monotonic())
            yield chunk
    finally:
        meter.close()


def _dataset(run: Run, data: str | None, size: int) -> Dataset:
    """The run's own data is split as in training, wherever it lies now; other data is as it is."""
    dataset = load_dataset(data or run.config.data.source, size)
    if _is_own(run, data, dataset if size == run.members[0].image_size else None):
        return split_dataset(dataset, **split_settings(run.config))
    if data is None:
        source = run.config.data.source
        raise UserError(
            f"{source} has changed since {run.member_folders[0].path} was trained. "
            f"To score it as it is now, pass --data={source}."
        )
    return dataset


def _is_own(run: Run, data: str | None, loaded: Dataset | None = None) -> bool:
    """Whether the run was trained on this data. A fingerprint holds for one image size."""
    dataset = loaded or load_dataset(data or run.config.data.source, run.members[0].image_size)
    return dataset.fingerprint == run.member_folders[0].record()["fingerprints"]["data.source"]


def _by_held_out_images(run: Run, data: str | None) -> list[Run]:
    """Sub-ensembles that share a validation set, so no net is scored on its training images."""
    if len(run.members) == 1 or not _is_own(run, data):
        return [run]
    groups = defaultdict(list)
    for folder, member in zip(run.member_folders, run.members, strict=True):
        alone = Run((folder,), (folder,), (member,))
        if not _is_own(alone, data or run.config.data.source):
            raise UserError(
                f"{folder.path} was trained on other data than {run.member_folders[0].path}, so "
                "they share no validation set. Use --split=test."
            )
        held_out = load_split(alone, "val", data or run.config.data.source)
        groups[held_out.rows.tobytes()].append((folder, member))
    rows = np.frombuffer(b"".join(groups), np.int64)
    if len(np.unique(rows)) < len(rows):
        raise UserError(
            "These runs hold out different, overlapping validation sets. "
            "Evaluate them one by one, or together with --split=test."
        )
    return [Run(run.folders, *zip(*pairs, strict=True)) for pairs in groups.values()]
