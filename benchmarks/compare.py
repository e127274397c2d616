"""Time training and prediction beside PyTorch, and print a Markdown table."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import report
from benchmarks.stand_in import random_images
from benchmarks.timing import Work, alternate, repeated
from cifar_jax.config import flatten, input_size
from cifar_jax.errors import UserError
from cifar_jax.files import write_json

OURS = "cifar_jax"
TASKS = ("train", "predict1", "predict")


class Family(NamedTuple):
    recipe: str
    cpu_batch: int | None = None  # where the recipe's own batch takes a CPU many seconds
    large_batch: tuple[int, int] = (128, 4096)  # of prediction, on a CPU and on a GPU
    places: bool = False  # takes MiniPlaces' images rather than CIFAR's


FAMILIES = {
    "vgg": Family("vgg"),
    "small_cnn": Family("small_cnn", large_batch=(1024, 4096)),
    "very_deep": Family("very_deep", large_batch=(256, 4096)),
    "nin": Family("nin", large_batch=(256, 4096)),
    "vgg_bn_drop": Family("vgg_bn_drop"),
    "periscope_slim": Family("periscope:slim", 64, (64, 512), places=True),
    "periscope_smarter": Family("periscope:smarter", 32, (32, 512), places=True),
    "resnet18": Family("resnet18"),
    "wrn": Family("wrn", 16, (64, 2048)),
    "sprint": Family("fast94", large_batch=(256, 4096)),
}


class Row(NamedTuple):
    model: str
    task: str
    batch: int
    reduced: bool  # whether the batch is below the recipe's
    images_per_second: dict[str, float]  # ours, PyTorch's defaults, then its other modes

    def ratio(self, *, best: bool) -> float:
        own, *theirs = self.images_per_second.values()
        return own / (max(theirs) if best else theirs[0])


def measure(name: str, args: argparse.Namespace) -> Iterator[Row]:
    from benchmarks import ours, torch_nets, torch_steps

    family, platform = FAMILIES[name], ours.one_device().platform
    on_cpu = platform == "cpu"
    if family.places:
        source = random_images(size=128, classes=100, count=512)
    else:
        source = args.data or random_images()
    changes: dict[str, Any] = {"data.source": str(source), "precision": args.precision}
    if batch := args.batch or (on_cpu and family.cpu_batch):
        changes |= {"train.batch_size": batch, "train.accumulate": 1}
    training = ours.Training(family.recipe, changes)

    config, classes = training.config, len(training.plan.data.class_names)
    size = input_size(config)
    net = torch_nets.create_net(**config.model, num_classes=classes, size=size)
    if torch_nets.parameters(net) != training.parameters:
        raise UserError(f"The two sides' {name} differ in size. Update benchmarks/torch_nets.py.")
    modes = torch_steps.modes(platform, training.precision, compiled=args.compile)

    def speeds(sides: dict[str, Work], images: int, stack: int = 1) -> dict[str, float]:
        times = alternate(sides, seconds=args.seconds, rounds=args.rounds)
        times[own] /= stack
        return {side: images / seconds for side, seconds in times.items()}

    own = f"{OURS} {training.precision}"
    if "train" in args.tasks:
        sides = {own: training.dispatches(training.feed())}
        for mode in modes:
            twin = torch_steps.Training(net, mode, flatten(config))
            sides[f"PyTorch {mode}"] = twin.steps(training.batch_size, size, classes)
        rates = speeds(sides, training.batch_size, training.stack)
        yield Row(name, "train", training.batch_size, bool(batch), rates)

    counts = {"predict1": 1, "predict": args.batch or family.large_batch[not on_cpu]}
    counts = {task: count for task, count in counts.items() if task in args.tasks}
    if counts:
        run, plain = training.run(), training.views("plain")
        twins = {m: torch_steps.predictor(net, m, training.preprocess, plain, size) for m in modes}
    for count in counts.values():
        pixels = training.images.take(np.arange(count) % len(training.images))
        sides = {own: repeated(functools.partial(run.predict, pixels))}
        for mode, predict in twins.items():
            sides[f"PyTorch {mode}"] = mode.work(functools.partial(predict, pixels))
        yield Row(name, "predict", count, False, speeds(sides, count))


def render(rows: Sequence[Row]) -> str:
    worst = min(rows, key=lambda row: row.ratio(best=True))
    lines = [
        [
            row.model,
            row.task,
            f"{row.batch}{'†' * row.reduced}",
            *map(report.figure, row.images_per_second.values()),
            f"{row.ratio(best=False):.2f}x",
            ("**{:.2f}x (worst)**" if row is worst else "{:.2f}x").format(row.ratio(best=True)),
        ]
        for row in rows
    ]
    header = ["Model", "Task", "Batch", *worst.images_per_second, "vs float32", "vs best"]
    note = "Images a second." + " † Not the recipe's own batch." * any(r.reduced for r in rows)
    return f"{report.table(header, lines, labels=2)}\n\n{note}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.timing_parser(__doc__)
    add = parser.add_argument
    add("--models", type=report.names_from(FAMILIES), default=FAMILIES, help=", ".join(FAMILIES))
    add("--tasks", type=report.names_from(TASKS), default=TASKS, help=", ".join(TASKS))
    add("--compile", action="store_true", help="add torch.compile, with CUDA graphs on a GPU")
    add("--data", metavar="PATH", help="a source of 32x32 images (default: random ones)")
    add("--batch", type=report.above_zero(int), help="in place of each training and large batch")
    add("--precision", default="auto", help="ours, and that of PyTorch's channels-last side")
    args = parser.parse_args(argv)

    from benchmarks import ours, torch_steps

    facts: dict[str, Any] = {**report.machine(), "device": str(ours.one_device())}
    rows: list[Row] = []
    for name in args.models:
        for row in measure(name, args):
            rows.append(row)
            report.progress(f"{name} {row.task} {row.batch}: {row.ratio(best=True):.2f}x")
            if args.json:
                write_json(args.json, {**facts, "rows": [row._asdict() for row in rows]})
        ours.free_memory()
        torch_steps.free_memory()
    print(f"{render(rows)} On {facts['device']}: {report.describe(facts)}")


if __name__ == "__main__":
    report.run_main(main)
