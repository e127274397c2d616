"""The arguments that several commands share."""

import argparse
from typing import TYPE_CHECKING

from cifar_jax.config.settings import COMBINATIONS, PRECISIONS, VIEWS
from cifar_jax.errors import UserError

if TYPE_CHECKING:
    from cifar_jax.inference.run import Run


def add_runs(
    parser: argparse.ArgumentParser, *, checkpoint: bool = True, onnx: bool = False
) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder" + " or an .onnx file" * onnx)
    add("--model", action="append", default=[], help="your own model's package.module:Class")
    if checkpoint:
        add("--checkpoint", default="best", help="best (the default), latest, or a kept epoch")


def add_inference(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--views", choices=VIEWS, help="default: those that each run chose")
    add("--combine", choices=COMBINATIONS, help="default: the first run's rule")
    add("--precision", choices=PRECISIONS, help="default: each run's own")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="SOURCE", help="default: the data that the run was trained on"
    )


def open_runs(args: argparse.Namespace) -> "Run":
    from cifar_jax import progress
    from cifar_jax.inference.run import load

    progress.show_logs()
    options = ("checkpoint", "views", "combine", "precision", "model")
    run = load(args.runs, **{name: getattr(args, name) for name in options if name in args})
    if args.model:
        from cifar_jax.models import named_code

        used = [name for m in run.members if m.config for name in named_code(m.config.model)]
        for name in set(args.model) - set(used):
            raise UserError(f"No run uses --model={name}, and it replaces no model. Leave it out.")
    return run


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)
