"""The arguments that several commands share."""

import argparse
from typing import TYPE_CHECKING

from cifar_jax.config.settings import COMBINATIONS, PRECISIONS, VIEWS

if TYPE_CHECKING:
    from cifar_jax.inference.run import Run


def add_runs(parser: argparse.ArgumentParser, *, checkpoint: bool = True) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder")
    add("--model", action="append", default=[], help="your own model's package.module:Class")
    if checkpoint:
        add("--checkpoint", default="best", help="best (the default), latest, or a kept epoch")


def add_inference(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--views", choices=VIEWS, help="default: each recipe's own")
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
    return load(args.runs, **{name: getattr(args, name) for name in options if name in args})


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)
