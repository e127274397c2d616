"""Find the parts of an image that a net relies on, by hiding one patch at a time.

The method and its constants are those of jonhoo/periscope. Lengths are given for its 128x128
images, and scale with the side. See docs/occlusion.md.
"""

import itertools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from cifar_jax.data import Split
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.errors import UserError, suggest
from cifar_jax.files import atomic
from cifar_jax.inference.classifier import Classifier, chunk_size, chunks
from cifar_jax.inference.evaluation import load_split, metered
from cifar_jax.inference.run import Run

logger = logging.getLogger(__name__)

REFERENCE_SIDE = 128
GRID = 16
PATCH_SIDE = 23
PATCH_FRAME = 2  # the patch's rim, which gets no noise
MASK_SIGMA = 7
BACKGROUND_SIGMA = 12
SELECTIONS = ("mistakes", "all")


def patch_grid(size: int) -> tuple[np.ndarray, int]:
    """Where patches start along either axis, [G], and their side. G is 16 if so many fit."""
    side = max(round(PATCH_SIDE * size / REFERENCE_SIDE), 1)
    return np.unique(np.linspace(0, size - side, GRID).round().astype(int)), side


def probes(pixels: np.ndarray) -> np.ndarray:
    """uint8 [N, S, S, 3] to [N, G, G, S, S, 3]: copies that each have one patch replaced.

    A patch gets the colour farthest from its mean, (mean + 0.5) mod 1, and fixed noise inside.
    """
    count, size = pixels.shape[:2]
    starts, side = patch_grid(size)
    frame = round(PATCH_FRAME * size / REFERENCE_SIDE)
    noise = np.random.RandomState(0).standard_normal((side - 2 * frame, side - 2 * frame, 3))
    shift = 0.5 + np.pad(noise, [(frame, frame), (frame, frame), (0, 0)])
    copies = np.empty((count, len(starts), len(starts), size, size, 3), np.uint8)
    copies[:] = pixels[:, None, None]
    for row, top in enumerate(starts):
        for column, left in enumerate(starts):
            patch = copies[:, row, column, top : top + side, left : left + side]
            patch[:] = np.rint((patch.mean((1, 2), keepdims=True) / 255 + shift) % 1 * 255)
    return copies


def detect(net: Classifier, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The probability of each image's `classes` [N, K] with each patch hidden: [N, K, G, G]."""
    grid = len(patch_grid(net.image_size)[0])
    found = np.empty((*classes.shape, grid, grid), np.float32)
    for rows in chunks(len(pixels), _images_per_chunk(net.image_size)):
        hidden = probes(pixels[rows]).reshape(-1, *pixels.shape[1:])
        answers = net.view_probabilities(hidden, "plain")[0].reshape(len(rows), grid, grid, -1)
        found[rows] = answers[np.arange(len(rows))[:, None], :, :, classes[rows]]
    return found


def masks(probabilities: np.ndarray, size: int) -> np.ndarray:
    """`detect`'s [..., G, G] to [..., size, size] in [0, 1]: 1 where hiding hurt the class."""
    probabilities = probabilities.astype(np.float64)
    mean = probabilities.mean((-2, -1), keepdims=True)
    deviation = probabilities.std((-2, -1), keepdims=True)
    scores = np.clip((mean + deviation - probabilities) / (2 * deviation + 1e-6), 0, 1)
    starts, side = patch_grid(size)
    offsets = np.arange(size)[:, None] - starts
    covers = ((offsets >= 0) & (offsets < side)).astype(float)  # [pixel, patch], along one axis
    counts = np.outer(covers.sum(1), covers.sum(1))
    per_pixel = covers @ scores @ covers.T / (counts + 0.01)
    return np.clip((_blur(per_pixel, MASK_SIGMA, axes=(-2, -1)) - 0.4) / 0.2, 0, 1)


def focus(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """uint8 [N, S, S, 3], left sharp where `mask` [N, S, S] is 1 and blurred where it is 0."""
    blurred = _blur(pixels.astype(np.float32), BACKGROUND_SIGMA, axes=(1, 2))
    return np.rint(blurred + mask[..., None] * (pixels - blurred)).astype(np.uint8)


def write_sets(
    run: Run,
    output: Path,
    *,
    data: str | None = None,
    images: str = "mistakes",
    limit: int | None = None,
) -> dict[str, int]:
    """Write masked copies of training images, and return how many each file has.

    goal.npz keeps what speaks for the true class, and notgoal.npz the rest. retrain.npz has both,
    the second as negative examples. Each also has the run's validation images, unaltered.
    """
    if images not in SELECTIONS:
        raise UserError(f"There are no images named {images}. {suggest(images, SELECTIONS)}")
    net, output = run.single("occlusion map"), Path(output)
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. Name a folder for the three sets.")
    train = load_split(run, "train", data)
    chosen = train.subset(_choose(net, train, images == "mistakes", limit or len(train)))
    if not len(chosen):
        raise UserError("The run gets every training image right. Use --images=all.")
    shared = {"class_names": np.array(run.class_names), **_validation(run, data)}
    count, labels = len(chosen), chosen.labels
    logger.info("Masking %s of %s training images.", f"{count:,}", f"{len(train):,}")

    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=output) as scratch:  # the sets may not fit in memory
        both = np.memmap(scratch, np.uint8, "w+", shape=(2 * count, *chosen.pixels.shape[1:]))
        goal, notgoal = both[:count], both[count:]
        for rows in metered(chunks(count, _images_per_chunk(net.image_size)), count):
            pixels = chosen.take(rows)
            mask = masks(detect(net, pixels, labels[rows, None])[:, 0], net.image_size)
            goal[rows], notgoal[rows] = focus(pixels, mask), focus(pixels, 1 - mask)
        sets = {
            "goal.npz": (goal, labels),
            "notgoal.npz": (notgoal, labels),
            "retrain.npz": (both, np.concatenate([labels, np.full_like(labels, NEGATIVE)])),
        }
        for name, (x, y) in sets.items():
            with atomic(output / name) as draft:
                np.savez(draft, x_train=x, y_train=y, **shared)
    return {name: len(y) for name, (_, y) in sets.items()}


def _choose(net: Classifier, train: Split, only_mistakes: bool, limit: int) -> np.ndarray:
    """Up to `limit` positions, drawn at random, since sources are often sorted by class."""
    order = np.random.RandomState(0).permutation(len(train))

    def mistakes() -> Iterator[int]:
        for chunk in metered(chunks(len(order), chunk_size(net.image_size)), len(order)):
            rows = order[chunk]
            predicted = net.view_probabilities(train.take(rows), "plain")[0][0].argmax(-1)
            yield from rows[predicted != train.labels[rows]]

    return np.sort(
        np.fromiter(itertools.islice(mistakes() if only_mistakes else order, limit), int)
    )


def _validation(run: Run, data: str | None) -> dict[str, Any]:
    try:
        val = load_split(run, "val", data)
    except UserError:  # the training split has loaded, so there is just no such split
        return {}
    return {"x_val": val.take(np.arange(len(val))), "y_val": val.labels}


def _images_per_chunk(size: int) -> int:
    return max(chunk_size(size) // len(patch_grid(size)[0]) ** 2, 1)


def _blur(array: np.ndarray, sigma: float, *, axes: tuple[int, int]) -> np.ndarray:
    scaled = sigma * array.shape[axes[0]] / REFERENCE_SIDE
    return ndimage.gaussian_filter(array, scaled, mode="nearest", axes=axes)
