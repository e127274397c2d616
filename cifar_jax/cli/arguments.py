"""The command line's grammar and its help."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from cifar_jax.config.settings import COMBINATIONS, PRECISIONS, VIEWS
from cifar_jax.errors import UserError, suggest
from cifar_jax.files import local_path

OVERRIDE = "--config."
COMMANDS = {
    "evaluate": "score runs on labelled images",
    "predict": "label image files",
    "report": "write a run's report, or compare several runs",
    "export": "write a run's model for use without this package",
    "occlude": "build training sets from what distracted a run",
    "list": "show the recipes, models and devices",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Without a command's name in front, the command is `train`."""
    command, rest = (argv[0], argv[1:]) if argv and argv[0][:1] != "-" else ("train", argv)
    if command == "train":
        overrides, rest = _take_overrides(rest)
        start = argparse.Namespace(command=command, overrides=overrides)
        return _train_parser().parse_args(rest, start)
    if command not in COMMANDS:
        raise UserError(
            f"There is no command {command}. {suggest(command, COMMANDS)} "
            "To train, use --config=RECIPE."
        )
    return _command_parser(command).parse_args(rest, argparse.Namespace(command=command))


def _take_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    overrides, rest, words = {}, [], list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith(OVERRIDE):
            rest.append(word)
            continue
        key, equals, text = word.removeprefix(OVERRIDE).partition("=")
        if not equals:  # `--config.KEY VALUE`, or a switch alone
            text = words.pop(0) if words and not words[0].startswith("--") else "true"
        overrides[key] = text
    return overrides, rest


def _train_parser() -> argparse.ArgumentParser:
    commands = "".join(f"\n  {name:10}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        usage="%(prog)s --config=RECIPE [--config.KEY=VALUE ...] [options]\n"
        "       %(prog)s COMMAND ...",
        description="Train an image classifier. The same command again resumes.\n"
        "Change any setting with a flag such as --config.train.epochs=5.",
        epilog=f"commands (each has --help):{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config", required=True, metavar="RECIPE", help="a name or file, then :VARIANT if any")
    add(
        "--workdir",
        type=local_path,
        metavar="DIR",
        help="default: runs/RECIPE, marked with overrides",
    )
    add("--overwrite", action="store_true", help="delete the run that the folder holds")
    add = parser.add_argument_group("several hosts").add_argument
    add("--distributed", action="store_true", help="let JAX detect Slurm or a TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="or give the address of process 0,")
    add("--num-processes", type=_positive, metavar="N", help="the number of processes")
    add("--process-id", type=int, metavar="I", help="and this one's, from 0")
    return parser


def _command_parser(command: str) -> argparse.ArgumentParser:
    parser = _Parser(description=COMMANDS[command], allow_abbrev=False)
    parser.prog += f" {command}"
    if command == "list":
        return parser
    add = parser.add_argument
    add("runs", nargs=1 if command == "export" else "+", metavar="RUN", help="a run folder")
    add("--model", action="append", default=[], help="your own model's package.module:Class")
    if command != "report":
        add("--checkpoint", default="best", help="best (the default), latest, or a kept epoch")
    if command in ("evaluate", "predict"):
        add("--views", choices=VIEWS, help="default: each recipe's own")
        add("--combine", choices=COMBINATIONS, help="default: the first run's rule")
        add("--precision", choices=PRECISIONS, help="default: each run's own")
    if command in ("evaluate", "report", "occlude"):
        add("--data", metavar="SOURCE", help="default: the data that the run was trained on")

    if command == "evaluate":
        add("--split", choices=("train", "val", "test"), help="default: test, if there is one")
        add("--json", action="store_true", help="print one JSON object")
        add("--output", type=_file, metavar="FILE", help="list predicted and true classes, as CSV")
    elif command == "predict":
        add("--images", type=local_path, required=True, metavar="PATH", help="a file or a folder")
        add("--format", choices=("csv", "kaggle", "miniplaces", "miniplaces-names"), default="csv")
        add("--top", type=_positive, metavar="K", help="classes to list; default 1, MiniPlaces 5")
        add("--output", type=_file, metavar="FILE", help="default: standard output")
    elif command == "report":
        add("--occlusion", action="store_true", help="show where the net looked in its mistakes")
        add(
            "--output", type=_file, metavar="FILE", help="default: RUN/report.html, comparison.html"
        )
    elif command == "export":
        add("--format", choices=("stablehlo", "safetensors"), required=True)
        add("--output", type=_file, required=True, metavar="FILE")
    elif command == "occlude":
        add("--images", choices=("mistakes", "all"), default="mistakes", help="of the training set")
        add("--limit", type=_positive, metavar="N", help="use only so many images")
        add("--output", type=local_path, required=True, metavar="DIR")
    return parser


def _file(text: str) -> Path:
    """Outputs replace their path whole, which suits no folder, device or link."""
    path = local_path(text)
    if path.exists() and not path.is_file():
        raise UserError(f"--output={text} is a folder or a device. Name an ordinary file.")
    return path.resolve() if path.is_symlink() else path


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)
