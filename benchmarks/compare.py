"""Time training and prediction beside PyTorch at the same precision, and print a Markdown table."""

import argparse
import functools
import os
import statistics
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
# Each library reads its limit when it starts.
AVX2 = {
    "CIFAR_JAX_KERNELS": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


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
# These download their weights, so they run only when named. `backbones.py` says what they are.
PRETRAINED = {
    name: Family("photos:finetune", 16, (32, 512), places=True)
    for name in ("timm_resnet18", "timm_resnet50", "timm_convnext_tiny", "timm_dinov2_small")
}


class Row(NamedTuple):
    model: str
    task: str
    batch: int
    reduced: bool  # whether the batch is below the recipe's
    images_per_second: dict[str, float]  # ours, then PyTorch's modes

    def best_mode(self) -> str:
        return max(list(self.images_per_second)[1:], key=self.images_per_second.__getitem__)

    def ratio(self) -> float:
        return self.images_per_second[OURS] / self.images_per_second[self.best_mode()]


def measure(name: str, args: argparse.Namespace) -> Iterator[Row]:
    from benchmarks import backbones, ours, torch_nets, torch_steps

    family, platform = (FAMILIES | PRETRAINED)[name], ours.one_device().platform
    on_cpu = platform == "cpu"
    if family.places:
        source = random_images(size=128, classes=100, count=512)
    else:
        source = args.data or random_images()
    changes: dict[str, Any] = {"data.source": str(source), "precision": args.precision}
    if batch := args.batch or (on_cpu and family.cpu_batch):
        changes |= {"train.batch_size": batch, "train.accumulate": 1}
    if backbone := backbones.BACKBONES.get(name):
        changes |= {"model.name": backbone.name, "data.image_size": backbone.image_size}
        changes |= {
            "model.drop_path": 0.0,
            "train.freeze_statistics": False,
            "train.fit_head": False,
        }
    training = ours.Training(family.recipe, changes)

    config, classes = training.config, len(training.plan.data.class_names)
    size = input_size(config)
    if backbone:
        net = backbones.create_twin(backbone.name, size=size, num_classes=classes)
    else:
        net = torch_nets.create_net(**config.model, num_classes=classes, size=size)
    if not backbone and torch_nets.parameters(net) != training.parameters:
        raise UserError(f"The two sides' {name} differ in size. Update benchmarks/torch_nets.py.")
    modes = torch_steps.modes(platform, training.precision, compiled=args.compile)

    def speeds(sides: dict[str, Work], images: int, stack: int = 1) -> dict[str, float]:
        times = alternate(sides, seconds=args.seconds, rounds=args.rounds, rivals=list(sides)[1:])
        times[OURS] /= stack
        return {side: images / seconds for side, seconds in times.items()}

    if "train" in args.tasks:
        sides = {OURS: training.dispatches(training.feed())}
        for mode in modes:
            twin = torch_steps.Training(net, mode, flatten(config))
            sides[str(mode)] = twin.steps(training.batch_size, size, classes)
        rates = speeds(sides, training.batch_size, training.stack)
        yield Row(name, "train", training.batch_size, bool(batch), rates)

    counts = {"predict1": 1, "predict": args.batch or family.large_batch[not on_cpu]}
    counts = {task: count for task, count in counts.items() if task in args.tasks}
    if counts:
        run, plain = training.run(), training.views("plain")
        twins = {m: torch_steps.predictor(net, m, training.preprocess, plain, size) for m in modes}
    for task, count in counts.items():
        pixels = training.images.take(np.arange(count) % len(training.images))
        sides = {OURS: repeated(functools.partial(run.predict, pixels))}
        for mode, predict in twins.items():
            sides[str(mode)] = mode.work(functools.partial(predict, pixels))
        yield Row(name, task, count, False, speeds(sides, count))


def render(rows: Sequence[Row]) -> str:
    worst = min(rows, key=Row.ratio)
    lines = [
        [
            row.model,
            row.task,
            row.best_mode(),
            f"{row.batch}{'†' * row.reduced}",
            *(report.figure(row.images_per_second[side]) for side in (OURS, row.best_mode())),
            ("**{:.2f}x (worst)**" if row is worst else "{:.2f}x").format(row.ratio()),
        ]
        for row in rows
    ]
    header = ["Model", "Task", "PyTorch's fastest mode", "Batch", OURS, "PyTorch", "Ratio"]
    means = ", ".join(
        f"{task} {statistics.geometric_mean(ratios):.2f}x"
        for task in TASKS
        if (ratios := [row.ratio() for row in rows if row.task == task])
    )
    note = "Images a second." + " † Not the recipe's own batch." * any(r.reduced for r in rows)
    return f"{report.table(header, lines, labels=3)}\n\n{note} Geometric means: {means}."


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.timing_parser(__doc__)
    add = parser.add_argument
    names = FAMILIES | PRETRAINED
    add("--models", type=report.names_from(names), default=FAMILIES, help=", ".join(names))
    add("--tasks", type=report.names_from(TASKS), default=TASKS, help=", ".join(TASKS))
    add("--compile", action="store_true", help="add torch.compile, with CUDA graphs on a GPU")
    add("--data", metavar="PATH", help="a source of 32x32 images (default: random ones)")
    add("--batch", type=report.above_zero(int), help="in place of each training and large batch")
    add("--precision", default="auto", help="of both sides")
    add("--avx2", action="store_true", help="hold both sides to AVX2, and so to float32")
    args = parser.parse_args(argv)
    if args.avx2:
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip()
        os.environ.update(AVX2, XLA_FLAGS=flags)

    from benchmarks import ours, torch_steps

    facts: dict[str, Any] = {
        **report.machine(),
        "device": str(ours.one_device()) + ", held to AVX2" * args.avx2,
    }
    rows: list[Row] = []
    for name in args.models:
        for row in measure(name, args):
            rows.append(row)
            report.progress(f"{name} {row.task} {row.batch}: {row.ratio():.2f}x")
            if args.json:
                write_json(args.json, {**facts, "rows": [row._asdict() for row in rows]})
        ours.free_memory()
        torch_steps.free_memory()
    print(f"{render(rows)} On {facts['device']}: {report.describe(facts)}")


if __name__ == "__main__":
    report.run_main(main)
