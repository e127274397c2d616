"""MNIST's IDX files, such as `train-images-idx3-ubyte`, plain or gzipped."""

import gzip
from pathlib import Path

import numpy as np

from cifar_jax.data.archives import reading
from cifar_jax.data.cache import Source, Writer
from cifar_jax.data.sources.labels import number_classes

_SPLITS = {"train": "train", "t10k": "test"}


def recognise(path: Path) -> Source | None:
    pairs = {}
    for prefix, split in _SPLITS.items():
        images, labels = (_find(path, f"{prefix}-{role}") for role in ("images", "labels"))
        if images and labels:
            pairs[split] = images, labels

    def read(writer: Writer) -> list[str]:
        labels = {split: _read(pair[1]).astype(np.int64) for split, pair in pairs.items()}
        for split, (images, _) in pairs.items():
            writer.add(split, _read(images, len(labels[split])), labels[split])
        return number_classes(str(path), None, labels)[0]

    return Source(str(path), sum(pairs.values(), ()), read) if pairs else None


def _find(folder: Path, start: str) -> Path | None:
    return min(filter(Path.is_file, folder.glob(f"{start}[-.]idx?-ubyte*")), default=None)


def _read(path: Path, count: int | None = None) -> np.ndarray:
    with reading(path), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        dimensions = file.read(4)[3]
        length, *shape = np.frombuffer(file.read(4 * dimensions), ">u4")
        return np.frombuffer(file.read(), np.uint8).reshape(count or length, *shape)
