"""Time everything around the model: start-up, loading, ZCA, views, checkpoints, feeds, memory."""

import argparse
import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import processes, report
from benchmarks.stand_in import random_images
from benchmarks.timing import alternate, repeated, stopwatch
from cifar_jax.config import input_size
from cifar_jax.data import list_images, load_dataset
from cifar_jax.errors import UserError
from cifar_jax.files import write_json

PICKLES, BINARIES = "cifar-10-batches-py", "cifar-10-batches-bin"
LAYOUTS = {PICKLES: 32, BINARIES: 32, "kaggle": 32, "folders": 32, "miniplaces": 128}
FIRST_STEP = (sys.executable, "-m", "benchmarks.first_step")


class Row(NamedTuple):
    what: str
    unit: str
    value: float
    peer: str = ""
    peer_value: float | None = None


def startup(args: argparse.Namespace) -> Iterator[Row]:
    for what, flags, status in [
        ("`--help`", ["--help"], 0),
        ("A config error", ["--config=vgg", "--config.train.epoch=1"], 1),
    ]:
        times = [_run([*report.LAUNCH, *flags], status=status).seconds for _ in range(args.rounds)]
        yield Row(what, "s", statistics.median(times))


def first_step(args: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        env = {"CIFAR_JAX_CACHE": scratch, "JAX_COMPILATION_CACHE_DIR": ""}
        flags = ["cifar_jax", "--config=vgg", f"--config.data.source={args.source}"]
        cold, cached = (
            _run([*FIRST_STEP, *flags, f"--workdir={scratch}/{name}"], env) for name in "ab"
        )
        peer = _run([*FIRST_STEP, "torch", args.source], env)
    name = "PyTorch float32"
    yield Row("`vgg`, command to first step, cold", "s", cold.seconds, name, peer.seconds)
    yield Row("`vgg`, command to first step, cached", "s", cached.seconds, name, peer.seconds)


def loading(args: argparse.Namespace) -> Iterator[Row]:
    found = {args.data / name: size for name, size in LAYOUTS.items()} if args.data else {}
    sources = {path: size for path, size in found.items() if path.exists()}
    for path, size in {**sources, random_images(): 32}.items():
        load = functools.partial(load_dataset, str(path), size)
        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch.dict(os.environ, CIFAR_JAX_CACHE=scratch),
        ):
            cold = stopwatch(load)
            cached = statistics.median(stopwatch(load) for _ in range(args.rounds))
            data = load()
        count = sum(len(split or ()) for split in (data.train, data.val, data.test))
        what = f"Load {path.suffix or path.name}, {count:,} images"
        peer = _plain_read(path, data)
        yield Row(f"{what}, cold", "s", cold, *peer)
        yield Row(f"{what}, cached", "s", cached, *peer)


def zca(args: argparse.Namespace) -> Iterator[Row]:
    import jax
    import torch

    from benchmarks import ours, torch_steps
    from cifar_jax.transforms.preprocess import fit_preprocess

    devices = ours.one_device()
    batches = np.random.default_rng(0).random((10, args.images * 4, 24, 24, 3), np.float32)
    fit = functools.partial(fit_preprocess, lambda: batches, scale="feature", zca=True)

    def numpy_fit() -> np.ndarray:
        x = batches.reshape(-1, batches[0, 0].size)
        x = (x - x.mean(0)) / x.std(0)
        values, vectors = np.linalg.eigh((x.T @ x / len(x)).astype(np.float64))
        return vectors / np.sqrt(values + 0.01) @ vectors.T

    times = alternate({0: repeated(fit), 1: repeated(numpy_fit)}, **args.timing)
    yield Row(f"Fit ZCA, {40 * args.images:,} images of 24x24", "s", times[0], "NumPy", times[1])

    mode = torch_steps.modes(devices.platform, "float32", compiled=False)[0]
    fitted, images = devices.replicate((fit(), batches[0]))
    apply = jax.jit(lambda fitted, images: fitted(images))
    theirs = torch_steps.preprocessor(fitted, mode.device)
    tensor = torch.tensor(batches[0], device=mode.device)
    sides = [
        repeated(lambda: apply(fitted, images).block_until_ready()),
        mode.work(lambda: theirs(tensor)),
    ]
    own, peer = (len(tensor) / s for s in alternate(dict(enumerate(sides)), **args.timing).values())
    yield Row("Apply ZCA", "images/s", own, f"PyTorch {mode}", peer)


def views(args: argparse.Namespace) -> Iterator[Row]:
    from benchmarks import torch_nets, torch_steps

    for recipe, name, count in [
        ("fast94", "shifts", args.images),
        ("very_deep", "crops36", max(args.images // 4, 1)),
    ]:
        training = _training(recipe, args)
        size, classes = input_size(training.config), len(training.plan.data.class_names)
        net = torch_nets.create_net(**training.config.model, num_classes=classes, size=size)
        mode = torch_steps.modes(training.devices.platform, training.precision, compiled=False)[1]
        theirs = torch_steps.predictor(net, mode, training.preprocess, training.views(name), size)
        pixels = training.images.take(np.arange(count) % len(training.images))
        functions = enumerate([training.run(name).predict, theirs])
        sides = {side: repeated(functools.partial(f, pixels)) for side, f in functions}
        own, peer = (count / seconds for seconds in alternate(sides, **args.timing).values())
        yield Row(f"`{recipe}`, all views of `{name}`", "images/s", own, f"PyTorch {mode}", peer)


def checkpoint(args: argparse.Namespace) -> Iterator[Row]:
    from benchmarks.epoch import checkpoint_seconds

    for recipe in args.recipes:
        times = checkpoint_seconds(_training(recipe, args), **args.timing)
        for verb in ("save", "load"):
            peer = f"torch.{verb}"
            yield Row(f"`{recipe}`, {verb} a checkpoint", "s", times[verb], peer, times[peer])


def epoch(args: argparse.Namespace) -> Iterator[Row]:
    from benchmarks.epoch import overheads

    for recipe in args.recipes:
        training = _training(recipe, args)
        seconds = overheads(training, **args.timing)
        # Augmentation and data movement are inside the steps' time already.
        whole = seconds.pop("steps") + seconds["logging"] + seconds["checkpoint"]
        yield Row(f"`{recipe}`, projected epoch of {training.plan.order.steps} steps", "s", whole)
        for chore, spent in {**seconds, "all four": sum(seconds.values())}.items():
            yield Row(f"`{recipe}`, {chore}", "% of epoch", 100 * spent / whole)


def feeds(args: argparse.Namespace) -> Iterator[Row]:
    training = _training("small_cnn", args)  # the lightest net, where feeding shows most
    sides = {kind: training.dispatches(training.feed(kind)) for kind in ("resident", "streaming")}
    for kind, seconds in alternate(sides, **args.timing).items():
        speed = training.batch_size * training.stack / seconds
        yield Row(f"`small_cnn`, {kind} feed", "images/s", speed)


def memory(args: argparse.Namespace) -> Iterator[Row]:
    for kind in ("resident", "streaming"):
        settings = [f"data.source={args.source}", "train.max_steps=5", f"train.feed={kind}"]
        with tempfile.TemporaryDirectory() as scratch:
            flags = [f"--workdir={scratch}", *(f"--config.{setting}" for setting in settings)]
            peak = _run([*report.LAUNCH, "--config=small_cnn", *flags]).peak_bytes
        if peak:
            yield Row(f"`small_cnn`, {kind} feed, 5 steps and scoring: peak", "GB", peak / 1e9)


PARTS = {
    part.__name__: part
    for part in (startup, first_step, loading, memory, zca, views, checkpoint, epoch, feeds)
}


def _training(recipe: str, args: argparse.Namespace) -> Any:
    from benchmarks import ours

    return ours.Training(recipe, {"data.source": args.source})


def _run(
    command: Sequence[str], env: dict[str, str] | None = None, *, status: int = 0
) -> processes.Outcome:
    outcome = processes.run(command, env)
    if outcome.status != status:
        raise UserError(f"{' '.join(command)} ended with {outcome.status}:\n{outcome.err[-2000:]}")
    return outcome


def _plain_read(path: Path, data: Any) -> tuple[str, float | None]:
    """How long NumPy or Pillow takes to read the same images, with no checks and no cache."""
    if path.suffix == ".npz":
        return "np.load", stopwatch(lambda: dict(np.load(path)))
    if path.name == BINARIES:
        files = list(path.glob("*.bin"))
        return "np.fromfile", stopwatch(lambda: [np.fromfile(file, np.uint8) for file in files])
    if path.name == PICKLES:  # the usual reader would run whatever code they hold
        return "", None
    # Unlabelled test images are not part of a dataset.
    files = [f for f in list_images(path) if data.test or "test" not in f.relative_to(path).parts]
    return "Pillow", stopwatch(lambda: [np.asarray(Image.open(f).convert("RGB")) for f in files])


def render(rows: Sequence[Row]) -> str:
    lines = []
    for what, unit, value, peer, theirs in rows:
        cells = ["", "", ""]
        if theirs is not None:
            speedup = theirs / value if unit == "s" else value / theirs
            cells = [peer, report.figure(theirs), f"{speedup:.2f}x"]
        lines.append([what, unit, report.figure(value), *cells])
    return report.table(["What", "Unit", "cifar_jax", "Peer", "Its", "Speed-up"], lines, labels=2)


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.timing_parser(__doc__)
    add = parser.add_argument
    add("--parts", type=report.names_from(PARTS), default=PARTS, help=", ".join(PARTS))
    add("--data", type=Path, metavar="DIR", help=f"holds some of: {', '.join(LAYOUTS)}")
    add("--recipes", default="vgg,fast94", help="of checkpoint and epoch (default vgg,fast94)")
    add("--images", type=report.above_zero(int), default=256, help="scales zca and views")
    args = parser.parse_args(argv)
    if args.data and not any((args.data / name).exists() for name in LAYOUTS):
        raise UserError(f"{args.data} holds none of {', '.join(LAYOUTS)}. Give their parent.")
    cifar = [args.data / name for name in (PICKLES, BINARIES)] if args.data else []
    args.source = str(next(filter(Path.exists, cifar), None) or random_images(count=50_000))
    args.recipes = args.recipes.split(",")
    args.timing = {"seconds": args.seconds, "rounds": args.rounds}

    facts = report.machine()
    rows: list[Row] = []
    for name in args.parts:
        for row in PARTS[name](args):
            rows.append(row)
            report.progress(f"{row.what}: {report.figure(row.value)} {row.unit}")
            if args.json:
                write_json(args.json, {**facts, "rows": [row._asdict() for row in rows]})
    print(f"{render(rows)}\n\n{report.describe(facts)}")


if __name__ == "__main__":
    report.run_main(main)
