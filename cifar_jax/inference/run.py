"""A trained run, an ensemble or an ONNX file, as users hold it. Only `loading` brings in JAX."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cifar_jax.config.settings import check
from cifar_jax.data import Decoding, Unreadable, fit_images, read_images
from cifar_jax.data.images import as_batch, is_fitted
from cifar_jax.errors import UserError
from cifar_jax.files import local_path
from cifar_jax.inference.backend import Backend, chunk_size
from cifar_jax.inference.ensemble import Answers, Member, Views, combine

if TYPE_CHECKING:
    import flax.linen as nn
    import jax
    from ml_collections import ConfigDict

    from cifar_jax.inference.net import Net
    from cifar_jax.runs.folder import RunFolder
    from cifar_jax.runs.history import Epoch


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Models whose probabilities are combined.

    Attributes:
        folders: Those that were named.
        members: One for each model. A folder with folds or seeds gives several.
        classes: The order of the columns. Members may have another.
        combine: "mean" or "median".
    """

    folders: tuple[RunFolder, ...]
    members: tuple[Member, ...]
    classes: tuple[str, ...]
    combine: str = "mean"

    @classmethod
    def of(cls, backend: Backend, views: Views | None = None) -> Run:
        """A run of a model that is in memory."""
        return cls((), (Member(backend, views or Views()),), backend.class_names)

    def __repr__(self) -> str:
        return f"Run({', '.join(str(folder.path) for folder in self.folders)})"

    @property
    def class_names(self) -> list[str]:
        return list(self.classes)

    @property
    def config(self) -> ConfigDict:
        if (config := self.members[0].config) is None:
            raise _only_in_folders("settings")
        return config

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

    @property
    def temperature(self) -> float:
        """What the logits of `model` are divided by, before the softmax."""
        return self.single("temperature").temperature

    def preprocess(self, images: Any) -> jax.Array:
        """Images to the input of `model`. uint8 images of the run's size may be traced."""
        import jax

        net = self.single("preprocessing")
        if not isinstance(images, jax.core.Tracer):
            images = fit_images(images, net.decoding)
        return net.inputs(images)

    def predict(self, images: Any) -> np.ndarray:
        """Paths, Pillow images or arrays of any sizes to float32 probabilities [N, C].

        The columns are in the order of `class_names`.
        """
        none = np.zeros((0, len(self.classes)), np.float32)
        return np.concatenate([none, *self.predict_chunks(images)])

    def features(self, images: Any) -> np.ndarray:
        """The same images to the float32 vectors [N, F] before the head; members side by side."""
        nets = self.nets

        def of_chunk(pixels: Mapping[Decoding, np.ndarray]) -> np.ndarray:
            return np.hstack([net.features(pixels[net.decoding]) for net in nets])

        parts = list(map(of_chunk, self._decoded(images, None)))
        return np.concatenate(parts or [of_chunk({r: fit_images([], r) for r in self.decodings})])

    def predict_chunks(
        self, images: Any, skipped: list[Unreadable] | None = None
    ) -> Iterator[np.ndarray]:
        """The rows of `predict`, some at a time. Given `skipped`, unreadable files go there."""
        return map(self.predict_decoded, self._decoded(images, skipped))

    def predict_decoded(self, pixels: Mapping[Decoding, np.ndarray]) -> np.ndarray:
        """Probabilities [N, C] of one batch, given as uint8 [N, S, S, 3] by each of `decodings`."""
        probabilities = combine(self._answers(pixels), self.combine)
        if np.isnan(probabilities).any():
            raise UserError("The model's outputs overflow. Try --precision=float32.")
        return probabilities

    @functools.cached_property
    def decodings(self) -> list[Decoding]:
        """The members' rules for decoding a picture, each once."""
        return list(dict.fromkeys(member.backend.decoding for member in self.members))

    @functools.cached_property
    def chunk_size(self) -> int:
        """How many images to predict at a time, so that pixels and answers fit in memory."""
        views = [len(member.views.of(member.backend).windows) for member in self.members]
        held = sum(views) if self.combine == "median" else max(views)
        size = max(decoding.image_size for decoding in self.decodings)
        return chunk_size(size, held * len(self.classes))

    @property
    def member_folders(self) -> tuple[RunFolder, ...]:
        return tuple(member.folder for member in self.members if member.folder)

    @property
    def nets(self) -> tuple[Net, ...]:
        """Each member's JAX net."""
        nets: Any = tuple(member.backend for member in self.members)
        if not all(hasattr(net, "variables") for net in nets):
            raise _only_in_folders("layers and weights")
        return nets

    def single(self, wanted: str) -> Net:
        """The one net. `wanted` says what is asked of it, for the error."""
        net, *others = self.nets
        if others:
            example = self.member_folders[0].path
            raise UserError(f"An ensemble has no single {wanted}. Name one run, such as {example}.")
        return net

    def recalibrated(self) -> Run:
        """The run with the views and temperatures that its folders hold now."""
        from cifar_jax.inference.loading import calibrated

        return dataclasses.replace(self, members=tuple(map(calibrated, self.members)))

    @functools.cached_property
    def columns(self) -> list[np.ndarray | slice]:
        """Where each member keeps the classes of `class_names`."""
        first = self.classes
        return [
            slice(None) if names == first else np.argsort(names)[np.argsort(first).argsort()]
            for names in (member.backend.class_names for member in self.members)
        ]

    def _answers(self, pixels: Mapping[Decoding, np.ndarray]) -> Iterator[Answers]:
        """Each member's views, in the order of `class_names`."""
        for member, columns in zip(self.members, self.columns, strict=True):
            answers = member.views.ask(member.backend, pixels[member.backend.decoding])
            yield Answers(answers.probabilities[..., columns], answers.weights)

    def _decoded(
        self, images: Any, skipped: list[Unreadable] | None
    ) -> Iterator[dict[Decoding, np.ndarray]]:
        images, size = as_batch(images), self.chunk_size
        readers: list[Iterator[Any]] = []
        for rule in self.decodings:
            if is_fitted(images, rule):
                readers.append(images[at : at + size] for at in range(0, len(images), size))
            else:
                readers.append(read_images(images, rule, size, skipped=skipped))
                skipped = None if skipped is None else []  # the other rules find the same files
        for pixels in zip(*readers, strict=True):
            yield dict(zip(self.decodings, pixels, strict=True))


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
    """Open a run folder or an .onnx file. Several, or folds or seeds, are an ensemble.

    Args:
        runs: The folders or files.
        checkpoint: "best", "latest", or the number of a kept epoch.
        views, combine, precision: In place of each run's own.
        model: "package.module:Class" of your own model, or several. A run folder is data, so the
            code that it names is imported only if you name it too.
        devices: How many to predict on; 0 takes all.
    """
    paths = [local_path(path) for path in ([runs] if isinstance(runs, str | Path) else runs)]
    if not paths:
        raise UserError("There is no run to load. Name at least one run folder.")
    for key, value in (("predict.views", views), ("predict.combine", combine)):
        if value is not None:
            check(key, value)
    trusted = [model] if isinstance(model, str) else list(model)
    options: dict[str, Any] = {"checkpoint": checkpoint, "precision": precision, "devices": devices}
    if all(map(is_onnx, paths)):
        _refuse_folder_options(paths[0], model=trusted, **options)

    folders, named = [], []
    for path in paths:
        if is_onnx(path):
            from cifar_jax.inference.onnx_file import OnnxFile

            named.append((path, Member(OnnxFile(path), Views())))
        else:
            from cifar_jax.runs.folder import RunFolder

            folders.append(RunFolder(path))
            folders[-1].record()  # a mistyped path is refused before JAX's slow import
            from cifar_jax.inference.loading import load_members

            named += [(path, one) for one in load_members(folders[-1], trusted=trusted, **options)]
    _refuse_different_classes(named)

    members = [member for _, member in named]
    if views is not None:
        members = [m._replace(views=Views(views, confident=m.views.confident)) for m in members]
    first = members[0]
    rule = combine or (first.config.predict.combine if first.config else "mean")
    return Run(tuple(folders), tuple(members), first.backend.class_names, rule)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def _refuse_folder_options(path: Path, **options: Any) -> None:
    for name, value in options.items():
        if value and (name, value) != ("checkpoint", "best"):
            raise UserError(f"--{name} is for run folders, and cannot change {path}. Leave it out.")


def _refuse_different_classes(named: Sequence[tuple[Path, Member]]) -> None:
    (first_path, first), *others = named
    for path, member in others:
        if odd := sorted(set(member.backend.class_names) ^ set(first.backend.class_names)):
            raise UserError(
                f"{first_path} and {path} have different classes: only one has "
                f"{', '.join(odd[:5])}. An ensemble needs runs trained on the same classes."
            )


def _only_in_folders(wanted: str) -> UserError:
    return UserError(f"An ONNX file gives probabilities only. For {wanted}, name the run's folder.")
