"""A frozen backbone's features, kept on disk so that each picture is computed only once.

A picture is known by the very pixels that the backbone is given. That covers the decoding rule.

The cache is a folder of shards. Each appears whole and never changes, so a kill loses at most one
shard's work, and two processes need no lock.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.data import Split
from cifar_jax.errors import UserError
from cifar_jax.files import atomic, cache_dir
from cifar_jax.inference.backend import chunk_size, chunks, metered

logger = logging.getLogger(__name__)

SHARD_PICTURES = 1024  # a power of two, so whole chunks fill it
_KEY = np.dtype("S16")

Shard = tuple[np.ndarray, np.ndarray]  # keys [n], and float32 features [n, F]


def cached_features(
    split: Split,
    compute: Callable[[np.ndarray], np.ndarray],
    identity: Any,
) -> np.ndarray:
    """The features of a split's pictures, float32 [N, F]; [0, 0] if it has none.

    Args:
        split: The pictures. Only a chunk of them is in memory at a time.
        compute: uint8 [n, S, S, 3] to features [n, F]. It gets only the pictures that are new,
            each once, in chunks whose length is a power of two, but for the last.
        identity: Anything that JSON can hold, and that changes whenever `compute` would give other
            features: a digest of the weights, the precision, the preprocessing and the view.
    """
    name = json.dumps([identity, split.image_size], sort_keys=True)
    folder = cache_dir() / "features" / _digest(name.encode()).hex()
    chunk = min(chunk_size(split.image_size), SHARD_PICTURES)

    def pixels(rows: np.ndarray) -> Iterator[np.ndarray]:
        for some in chunks(len(rows), chunk):
            yield split.take(rows[some])

    digests = [_digest(image.data) for images in pixels(np.arange(len(split))) for image in images]
    keys, rows, places = np.unique(np.array(digests, _KEY), return_index=True, return_inverse=True)
    features, missing = np.empty((0, 0), np.float32), np.ones(len(keys), bool)

    def fill(shard: Shard) -> None:
        nonlocal features
        if not features.size:
            features = np.empty((len(split), shard[1].shape[1]), np.float32)
        _, ours, theirs = np.intersect1d(keys, shard[0], assume_unique=True, return_indices=True)
        features[rows[ours]], missing[ours] = shard[1][theirs], False

    for shard in _stored(folder, keys):
        fill(shard)
    new = np.sort(rows[missing])  # in the split's order, which reads the disk in order
    if len(new):
        with contextlib.closing(metered(map(compute, pixels(new)), len(new))) as parts:  # type: ignore[type-var]
            for some in chunks(len(new), SHARD_PICTURES):
                computed = list(itertools.islice(parts, SHARD_PICTURES // chunk))
                shard = keys[places[new[some]]], np.concatenate(computed, dtype=np.float32)
                fill(shard)
                _store(folder, shard)
    copies = np.flatnonzero(rows[places] != np.arange(len(split)))
    features[copies] = features[rows[places[copies]]]
    return features


def _stored(folder: Path, keys: np.ndarray) -> Iterator[Shard]:
    """The shards that hold any of these sorted keys."""
    for path in sorted(folder.glob("[!.]*.npz")) if len(keys) else []:
        try:
            with path.open("rb") as file, np.load(file) as shard:
                held = shard["keys"]
                if (keys[keys.searchsorted(held) % len(keys)] == held).any():
                    yield held, shard["features"]
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            continue  # its pictures are computed again


def _store(folder: Path, shard: Shard) -> None:
    keys, features = shard
    try:
        with atomic(folder / f"{_digest(keys.tobytes()).hex()}.npz") as draft:
            np.savez(draft, keys=keys, features=features)
    except UserError as error:  # the features are at hand, so only a later run is slower
        logger.warning("%s", error)


def _digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[: _KEY.itemsize]
