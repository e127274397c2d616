"""Training sets of masked copies: what speaks for each image's class, and what distracts."""

import contextlib
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from cifar_jax.analysis.occlusion import detect, focus, images_per_chunk, masks
from cifar_jax.data import Split
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.errors import UserError, suggest
from cifar_jax.files import atomic
from cifar_jax.inference.backend import Backend, chunk_size, chunks, metered, plain
from cifar_jax.inference.held_out import held_out
from cifar_jax.inference.run import Run

logger = logging.getLogger(__name__)

SELECTIONS = ("mistakes", "all")
FILES = ("goal.npz", "notgoal.npz", "retrain.npz")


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
    the second as negative examples. Each also has the run's validation images, unaltered. Every
    image carries its original's hash, so that no run is scored on the original of a copy that it
    trained on.
    """
    if images not in SELECTIONS:
        raise UserError(f"There are no images named {images}. {suggest(images, SELECTIONS)}")
    net, train = run.single("occlusion map"), _split(run, data, "train")
    chosen = train.subset(_choose(net, train, images == "mistakes", limit or len(train)))
    if not len(chosen):
        raise UserError("The run gets every training image right. Use --images=all.")
    try:
        val = _split(run, data, "val")
    except UserError:  # the training split has loaded, so there is just no such split
        val = train.subset(np.arange(0))
    count, labels, origins = len(chosen), chosen.labels, chosen.origins
    # Two copies of each image go in the scratch file, and two in each pair of files.
    _require_room(output, (6 * count + 4 * len(val)) * chosen.image_size**2 * 3)
    logger.info("Masking %s of %s training images.", f"{count:,}", f"{len(train):,}")

    # No file gets its name before all three are written.
    with contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(atomic(output / name)) for name in FILES]
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=output))
        goal_and_notgoal, x_val = np.split(_mask(net, chosen, val, scratch), [2 * count])
        shared: dict[str, Any] = {"class_names": np.array(run.class_names)}
        if len(val):
            shared.update(x_val=x_val, y_val=val.labels, origins_val=val.origins)
        sets = [
            *((half, labels, origins) for half in np.split(goal_and_notgoal, 2)),
            (goal_and_notgoal, np.r_[labels, np.full(count, NEGATIVE)], np.tile(origins, 2)),
        ]
        for draft, (x, y, its_origins) in zip(drafts, sets, strict=True):
            np.savez(draft, x_train=x, y_train=y, origins_train=its_origins, **shared)
    return {name: len(y) for name, (_, y, _) in zip(FILES, sets, strict=True)}


def _mask(net: Backend, chosen: Split, val: Split, scratch: IO[bytes]) -> np.ndarray:
    """The goals, the not-goals and `val`, end to end in a file, since they may not fit in memory.

    The file is written before it is mapped: a write to a map of a full disk kills the process.
    """
    count, size = len(chosen), chosen.image_size

    def write(row: int, pixels: np.ndarray) -> None:
        scratch.seek(int(row) * size * size * 3)
        scratch.write(pixels.tobytes())

    for rows in metered(chunks(count, images_per_chunk(size, len(net.class_names))), count):
        pixels = chosen.take(rows)
        mask = masks(detect(net, pixels, chosen.labels[rows, None])[:, 0], size)
        write(rows[0], focus(pixels, mask))
        write(count + rows[0], focus(pixels, 1 - mask))
    for rows in chunks(len(val), chunk_size(size)):
        write(2 * count + rows[0], val.take(rows))
    scratch.flush()
    return np.memmap(scratch, np.uint8, "r", shape=(2 * count + len(val), size, size, 3))


def _choose(net: Backend, train: Split, only_mistakes: bool, limit: int) -> np.ndarray:
    """Up to `limit` positions, drawn at random, since sources are often sorted by class."""
    order = np.random.RandomState(0).permutation(len(train))

    def mistakes() -> Iterator[int]:
        size = chunk_size(train.image_size, len(net.class_names))
        for chunk in metered(chunks(len(order), size), len(order)):
            rows = order[chunk]
            yield from rows[plain(net, train.take(rows)).argmax(-1) != train.labels[rows]]

    return np.sort(
        np.fromiter(itertools.islice(mistakes() if only_mistakes else order, limit), int)
    )


def _split(run: Run, data: str | None, name: str) -> Split:
    (images,) = held_out(run.member_folders, run.classes, data, name).splits.values()
    return images


def _require_room(output: Path, needed: int) -> None:
    """Masking may take hours, so a disk that is too small is refused first."""
    existing = next(path for path in (output, *output.absolute().parents) if path.exists())
    if needed > shutil.disk_usage(existing).free:
        raise UserError(
            f"{output} has no room for {needed / 1e6:,.1f} MB of masked images. "
            "Free some space, or use --limit or another --output."
        )
