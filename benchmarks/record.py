"""Project the training time of fast94, and of the record recipe's steps in PyTorch."""

import argparse
from collections.abc import Sequence
from typing import Any

from benchmarks import report
from benchmarks.stand_in import random_images
from benchmarks.timing import Work, alternate
from cifar_jax.files import write_json

# Fulcrum's E1 (fulcrumresearch/cifar-10-speedrun): steps by input side, and what they optimise.
RECORD_STEPS = {24: 96, 28: 96, 32: 92}
RECORD_BATCH = 1536
RECORD_SETTINGS = {"optimizer.name": "muon", "loss.label_smoothing": 0.09}
BATCHES = {"cpu": (32, 64, 128, 256, 512), "cuda": (768, 1536, 3072)}
CLASSES = 10


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """The record is charged passes at PyTorch's best batch, but only its own 284 updates."""
    from benchmarks import ours, torch_nets, torch_steps

    source = args.data or random_images(count=50_000)
    training = ours.Training("fast94", {"data.source": str(source)})
    mode = torch_steps.modes(training.devices.platform, training.precision, compiled=args.compile)[
        -1
    ]
    net = torch_nets.create_net("record", num_classes=CLASSES, size=32)
    twin = torch_steps.Training(net, mode, RECORD_SETTINGS)

    def passes(batch: int, size: int) -> Work:
        return mode.work(twin.gradients(batch, size, CLASSES))

    timing = {"seconds": args.seconds, "rounds": args.rounds}
    batches = [args.batch] if args.batch else BATCHES[mode.device]
    times = alternate({batch: passes(batch, 28) for batch in batches}, **timing)
    speeds = {batch: batch / seconds for batch, seconds in times.items()}
    best = max(speeds, key=speeds.__getitem__)

    feed, our_steps = training.feed(), training.steps_by_size()
    sides: dict[Any, Work] = {}
    for size in sorted({*our_steps, *RECORD_STEPS}):
        if size in our_steps:
            sides["ours", size] = training.dispatches(feed, size)
        if size in RECORD_STEPS:
            sides["record", size] = passes(best, size)
    sides["update"] = mode.work(twin.update)
    times = alternate(sides, **timing)

    def stages(steps: dict[int, int], batch: int, seconds: dict[int, float]) -> list[dict]:
        return [
            {"size": size, "steps": count, "batch": batch, "seconds": count * seconds[size]}
            for size, count in steps.items()
        ]

    our_step = {size: times["ours", size] / training.stack for size in our_steps}
    their_step = {
        size: times["record", size] * RECORD_BATCH / best + times["update"] for size in RECORD_STEPS
    }
    return {
        "device": str(training.devices),
        "pytorch_images_per_second_by_batch": speeds,
        "runs": {
            f"{training.config.recipe}, {training.precision}": stages(
                our_steps, training.batch_size, our_step
            ),
            f"Record, PyTorch {mode}, passes of {best}": stages(
                RECORD_STEPS, RECORD_BATCH, their_step
            ),
        },
    }


def render(result: dict[str, Any]) -> str:
    rows, totals = [], []
    for name, stages in result["runs"].items():
        totals.append(sum(stage["seconds"] for stage in stages))
        steps, sizes = ("/".join(str(s[key]) for s in stages) for key in ("steps", "size"))
        seconds = "/".join(report.figure(stage["seconds"]) for stage in stages)
        rows.append(
            [name, str(stages[0]["batch"]), sizes, steps, seconds, report.figure(totals[-1])]
        )
    header = ["Run", "Batch", "Sides", "Steps", "Seconds", "Projected seconds"]
    searched = ", ".join(
        f"{report.figure(speed)} at {batch}"
        for batch, speed in result["pytorch_images_per_second_by_batch"].items()
    )
    return (
        f"{report.table(header, rows)}\n\n"
        f"fast94 takes {totals[0] / totals[1]:.2f} of the record's time. "
        f"PyTorch's images a second at 28 pixels, by batch: {searched}. "
        f"On {result['device']}: {report.describe(result)}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.timing_parser(__doc__)
    add = parser.add_argument
    add("--compile", action="store_true", help="run the record under torch.compile")
    add("--data", metavar="PATH", help="CIFAR-10 (default: 50,000 random images)")
    add("--batch", type=report.above_zero(int), help="PyTorch's batch (default: its fastest)")
    args = parser.parse_args(argv)
    result = {**report.machine(), **measure(args)}
    print(render(result))
    if args.json:
        write_json(args.json, result)


if __name__ == "__main__":
    report.run_main(main)
