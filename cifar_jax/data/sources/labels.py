"""From labels as sources give them, in arrays or by name, to class names and numbers."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar_jax.data.cache import Example, Source, Writer
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.data.listing import natural_key
from cifar_jax.data.sources.pickles import as_text
from cifar_jax.errors import UserError, suggest

MAX_CLASSES = 100_000


class Labelled(NamedTuple):
    """An image file and the name of its class."""

    split: str
    path: str
    label: str
    name: str  # what reports and predictions call the image
    group: str = ""


def source_of(origin: Path, images: Sequence[Labelled], tables: Iterable[Path] = ()) -> Source:
    """The source of these images. Its classes are those trained on, in the order of their names."""
    names = {image.label for image in images if image.split == "train"}
    names = names or {image.label for image in images}
    number = {name: index for index, name in enumerate(sorted(names, key=natural_key))}
    for image in images:
        if image.label not in number:
            raise UserError(
                f"{origin} has the unknown class {image.label!r} among its {image.split} images, "
                f"with none to train on. {suggest(image.label, number)}"
            )

    def read(writer: Writer) -> list[str]:
        writer.add_files(
            [Example(i.split, i.path, number[i.label], i.name, i.group) for i in images]
        )
        return list(number)

    return Source(str(origin), [*tables, *(image.path for image in images)], read)


def as_labels(labels: np.ndarray, name: str) -> np.ndarray:
    """Whole numbers or names, [N], from those, from a column of them, or from one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return np.array([as_text(label) for label in labels.tolist()], str)
    if labels.dtype.kind in "biuf":
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
        if labels.ndim == 1 and np.isin(labels, np.arange(NEGATIVE, MAX_CLASSES)).all():
            return labels.astype(np.int64)
    raise UserError(
        f"{name} must give each image one class: a name, a one-hot row, or a whole "
        f"number from 0 to {MAX_CLASSES - 1:,}."
    )


def number_classes(
    name: str, class_names: list[str] | None, labels: dict[str, np.ndarray]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The class names, and each split's labels as int64 [N], from what `as_labels` gives."""
    named = {split: values for split, values in labels.items() if values.dtype.kind == "U"}
    if not named:
        count = max(values.max(initial=NEGATIVE) for values in labels.values()) + 1
        return class_names or [str(number) for number in range(count)], labels
    used = {label for values in named.values() for label in values.tolist()}
    if class_names is None and len(named) < len(labels):
        raise UserError(f"{name} labels one split by name and one by number. Add class_names.")
    class_names = class_names or sorted(used, key=natural_key)
    if unknown := used - set(class_names):
        raise UserError(f"{name} has the label {min(unknown)!r}. Add it to class_names.")
    number = {label: index for index, label in enumerate(class_names)}
    numbered = {
        split: np.array([number[label] for label in values.tolist()], np.int64)
        for split, values in named.items()
    }
    return class_names, labels | numbered
