"""A trained run, or an ensemble of them, as users hold it."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from cifar_jax.config import assign
from cifar_jax.config.settings import check
from cifar_jax.data import Split, fit_images, read_images
from cifar_jax.errors import UserError
from cifar_jax.inference.classifier import Classifier, build_model, chunk_size, chunks, combine
from cifar_jax.parallel import Devices
from cifar_jax.runs.checkpoints import Checkpoints
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import Epoch
from cifar_jax.transforms.preprocess import Preprocess

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """`folders` are those that were named; `members` has a net for each of `member_folders`."""

    folders: tuple[RunFolder, ...]
    member_folders: tuple[RunFolder, ...]
    members: tuple[Classifier, ...]

    def __repr__(self) -> str:
        return f"Run({', '.join(str(folder.path) for folder in self.folders)})"

    @property
    def class_names(self) -> list[str]:
        return list(self.members[0].class_names)

    @property
    def config(self) -> ConfigDict:
        return self.members[0].config

    @property
    def summary(self) -> dict[str, Any]:
        """summary.json; empty before training has ended, and for a list of runs."""
        return self.folders[0].summary() if len(self.folders) == 1 else {}

    @property
    def history(self) -> list[Epoch]:
        self.single("history")
        return self.member_folders[0].history()

    @property
    def model(self) -> nn.Module:
        return self.single("model").model

    @property
    def variables(self) -> dict[str, Any]:
        return self.single("set of variables").variables

    def preprocess(self, images: Any) -> jax.Array:
        """uint8 images to the input of `model`. Images of the run's size may be traced."""
        member = self.single("preprocessing")
        if not isinstance(images, jax.core.Tracer):
            images = fit_images(images, member.image_size)
        return member.preprocess(images)

    def predict(self, images: Any) -> np.ndarray:
        """uint8 [N, H, W, 3] to float32 probabilities [N, C], in the order of `class_names`."""
        sized = {size: fit_images(images, size) for size in self.image_sizes}
        count = len(sized[self.image_sizes[0]])
        return np.concatenate(
            [
                self._predict({size: pixels[rows] for size, pixels in sized.items()})
                for rows in chunks(count, self._chunk)
            ]
            or [np.zeros((0, len(self.class_names)), np.float32)]
        )

    def features(self, images: Any) -> np.ndarray:
        """uint8 [N, H, W, 3] to the float32 vectors before the classifier; members side by side."""
        return np.hstack([m.features(fit_images(images, m.image_size)) for m in self.members])

    def predict_files(self, paths: Sequence[Path]) -> Iterator[np.ndarray]:
        """Probabilities of image files, in order, a few thousand at a time."""
        readers = [read_images(paths, size, self._chunk) for size in self.image_sizes]
        for pixels in zip(*readers, strict=True):
            yield self._predict(dict(zip(self.image_sizes, pixels, strict=True)))

    def predict_splits(self, splits: Mapping[int, Split]) -> Iterator[np.ndarray]:
        """Likewise for one split, loaded at each of `image_sizes`."""
        for rows in chunks(len(splits[self.image_sizes[0]]), self._chunk):
            yield self._predict({size: split.take(rows) for size, split in splits.items()})

    @property
    def image_sizes(self) -> list[int]:
        return sorted({member.image_size for member in self.members})

    def single(self, wanted: str) -> Classifier:
        if len(self.members) > 1:
            example = self.member_folders[0].path
            raise UserError(f"An ensemble has no single {wanted}. Name one run, such as {example}.")
        return self.members[0]

    @property
    def _chunk(self) -> int:
        return chunk_size(self.image_sizes[-1])

    def _predict(self, pixels: Mapping[int, np.ndarray]) -> np.ndarray:
        answers = []
        for member in self.members:
            probabilities, weights = member.view_probabilities(pixels[member.image_size])
            columns = {name: column for column, name in enumerate(member.class_names)}
            answers.append((probabilities[..., [columns[n] for n in self.class_names]], weights))
        return combine(answers, self.config.predict.combine)


def load(
    runs: str | Path | Sequence[str | Path],
    *,
    checkpoint: str | int = "best",
    views: str | None = None,
    combine: str | None = None,
    precision: str | None = None,
    model: str | Sequence[str] = (),
    devices: int = 0,
) -> Run:
    """Open a run folder. Several, or one with folds or seeds inside, are an ensemble.

    Args:
        runs: The folder or folders.
        checkpoint: "best", "latest", or the number of a kept epoch.
        views, combine, precision: In place of each recipe's own.
        model: "package.module:Class" of your own model, or several. A run folder is data, so the
            code that it names is imported only if you name it too.
        devices: How many to predict on; 0 takes all.
    """
    folders = tuple(map(RunFolder, [runs] if isinstance(runs, str | Path) else runs))
    if not folders:
        raise UserError("There is no run to load. Name at least one run folder.")
    changes = {"predict.views": views, "predict.combine": combine, "precision": precision}
    trusted = [model] if isinstance(model, str) else list(model)
    leaves = tuple(leaf for folder in folders for leaf in _usable_leaves(folder))
    check("devices", devices)
    local = Devices.select(devices).local
    members = tuple(_load_one(leaf, checkpoint, changes, trusted, local) for leaf in leaves)
    for leaf, member in zip(leaves, members, strict=True):
        if odd := sorted(set(member.class_names) ^ set(members[0].class_names)):
            raise UserError(
                f"{leaves[0].path} and {leaf.path} have different classes: only one has "
                f"{', '.join(odd[:5])}. An ensemble needs runs trained on the same classes."
            )
    return Run(folders, leaves, members)


def _usable_leaves(folder: RunFolder) -> list[RunFolder]:
    leaves = folder.leaves()
    ready = [leaf for leaf in leaves if Checkpoints(leaf.path, "accuracy").steps()]
    if ready and len(ready) < len(leaves):
        logger.warning("Only %d of the runs in %s have a checkpoint yet.", len(ready), folder.path)
    return ready or leaves


def _load_one(
    folder: RunFolder,
    checkpoint: str | int,
    changes: dict[str, Any],
    trusted: list[str],
    devices: Devices,
) -> Classifier:
    config, class_names = folder.config(), tuple(folder.record()["class_names"])
    for key, value in changes.items():
        if value is not None:
            assign(config, key, value)
    name = config.model.name
    if ":" in name and name not in trusted:
        raise UserError(
            f"{folder.path} uses the model {name}, and loading imports no code unasked. "
            f'If you trust it, pass --model={name}, or model="{name}" in Python.'
        )
    model = build_model(config, len(class_names), devices.dtype(config.precision))
    variables = Checkpoints(folder.path, config.train.select).weights(checkpoint)
    fitted = Preprocess.restore(folder.preprocess_arrays(), **config.preprocess)
    return Classifier(config, class_names, model, variables, fitted, devices)


def match_classes(split: Split, its_names: Sequence[str], names: Sequence[str]) -> Split:
    """The split with its labels renumbered to index `names`."""
    numbers = {name: number for number, name in enumerate(names)}
    used = [its_names[label] for label in np.unique(split.labels) if label >= 0]
    if unknown := [name for name in used if name not in numbers]:
        raise UserError(
            f"The data has classes that the run does not know: {', '.join(unknown[:5])}. "
            f"Classes are matched by name; rename them to the run's, such as {names[0]}."
        )
    table = np.array([*(numbers.get(name, -1) for name in its_names), -1], np.int32)
    return dataclasses.replace(split, labels=table[split.labels])
