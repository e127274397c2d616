"""Tries a file out before it is kept: against the run, and int8 against float32."""

import dataclasses
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cifar_jax.data import Split
from cifar_jax.errors import UserError
from cifar_jax.inference.evaluation import evaluate_split
from cifar_jax.inference.export.onnx.writing import untranslatable
from cifar_jax.inference.export.program import Program
from cifar_jax.inference.held_out import HeldOut, held_out
from cifar_jax.inference.onnx_file import OnnxFile
from cifar_jax.inference.run import Run

# In logarithms, so that a net that is certain of every probe cannot hide a fault.
MAX_LOG_ERROR = 0.005
CALIBRATION_IMAGES = 320
AGREEMENT_IMAGES = 1000
TIMING_SECONDS = 0.5


class Images(NamedTuple):
    calibration: np.ndarray  # uint8 [N, S, S, 3], from the training split
    scored: Split
    name: str  # of the split that `scored` comes from


def check(content: bytes, program: Program) -> str:
    """Refuses a file whose answers, at batches of 1 and 7, are not the run's."""
    pixels = _probes(program.decoding.image_size)
    with jax.default_matmul_precision("highest"):
        expected = program.expected(pixels)
    if not np.isfinite(expected).all():
        raise UserError("The run's own probabilities are not numbers. Export another --checkpoint.")
    try:
        file = _open(content)
        found = np.concatenate([file.run(pixels[:1]), file.run(pixels[1:])])
    except Exception as error:  # The runtime's errors share no other base.
        raise untranslatable(f"ONNX Runtime cannot run it ({error.__cause__ or error})") from error
    difference = abs(found - expected).max()
    ours, theirs = (np.log(probabilities + 1e-30) for probabilities in (found, expected))
    if not np.allclose(ours, theirs, rtol=MAX_LOG_ERROR, atol=MAX_LOG_ERROR):
        raise untranslatable(f"its probabilities differ from the run's, by up to {difference:.1e}")
    return f"In float32, the file's probabilities are within {difference:.1e} of the run's."


def find_images(program: Program, data: Any) -> Images:
    """Training images to calibrate on, and held-out ones to score, or else more training images."""
    folders, classes = program.run.member_folders, program.run.classes

    def decoded(images: HeldOut) -> Split:
        split = next(iter(images.splits.values()))
        deep = split.deep and split.deep.with_range(program.decoding.value_range)
        return dataclasses.replace(split, deep=deep)

    training = decoded(held_out(folders, classes, data, "train"))
    order = np.random.default_rng(0).permutation(len(training))
    calibration = training.take(order[:CALIBRATION_IMAGES])
    try:
        held = held_out(folders, classes, data)
        # All members answer in the file, so it has trained on what only one fold held out.
        if held.name != "train" and len(free := np.flatnonzero(held.scorers.all(0))):
            return Images(calibration, decoded(held).subset(free), held.name)
    except UserError:
        pass
    return Images(calibration, training.subset(np.sort(order[-AGREEMENT_IMAGES:])), "train")


def compare(before: bytes, after: bytes, images: Images) -> str:
    """A table of size, speed and held-out accuracy, and how often the two files agree."""
    files = [_open(before), _open(after)]
    first, second = (evaluate_split(Run.of(file), images.name, images.scored) for file in files)
    rows = {
        "": ("float32", "int8"),
        "size": tuple(f"{len(content) / 1e6:.2f} MB" for content in (before, after)),
        "one image": tuple(f"{1e3 * s:.2f} ms" for s in _seconds(files, images.calibration[:1])),
    }
    if images.name != "train":
        accuracies = (f"{each.scores['accuracy']:.2%}" for each in (first, second))
        rows[f"{images.name} accuracy"] = tuple(accuracies)
    table = "\n".join(f"{name:<16}{a:>12}{b:>12}" for name, (a, b) in rows.items())
    agreement = np.mean(first.predicted == second.predicted)
    return (
        f"{table}\nThe two give the same class for {agreement:.2%} of {len(images.scored):,} "
        f"{images.name} images." + " No image is held out from it." * (images.name == "train")
    )


def _open(content: bytes) -> OnnxFile:
    return OnnxFile(Path("the new file"), content)


def _probes(size: int) -> np.ndarray:
    """Eight pictures of coloured blocks and noise, so that a float32 export needs no data."""
    random = np.random.default_rng(0)
    places = np.arange(size) * 4 // size
    blocks = random.uniform(32, 224, (8, 4, 4, 3))[:, places][:, :, places]
    return (blocks + random.uniform(-32, 32, blocks.shape)).astype(np.uint8)


def _seconds(files: list[OnnxFile], pixels: np.ndarray) -> list[float]:
    """Each file's median time. They take turns, so that a busy machine slows both."""
    times: list[list[float]] = [[] for _ in files]
    while sum(map(sum, times)) < TIMING_SECONDS:
        for file, own in zip(files, times, strict=True):
            for _ in range(5):
                start = time.perf_counter()
                file.run(pixels)
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
