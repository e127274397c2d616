"""From the words of a command line to a command and its arguments."""

import argparse
import importlib
from collections.abc import Sequence
from typing import NoReturn

from cifar_jax.errors import UserError, suggest

OVERRIDE = "--config."
COMMANDS = {
    "evaluate": "score runs on labelled images",
    "predict": "label image files",
    "report": "write a run's report, or compare several runs",
    "audit": "find wrong labels, near-copies, outliers and unreadable files",
    "export": "write a run's model for use without this package",
    "occlude": "build training sets from what distracted a run",
    "list": "show the recipes, models and devices",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments, with the command's function as `main`. Without a name, it is `train`."""
    name, rest = (argv[0], argv[1:]) if argv and argv[0][:1] != "-" else ("train", argv)
    if name == "train":
        parser = _train_parser()
        overrides, rest = _take_overrides(rest)
        parser.set_defaults(overrides=overrides, words=list(argv))
    elif name in COMMANDS:
        parser = _Parser(description=COMMANDS[name], allow_abbrev=False)
        parser.prog += f" {name}"
    else:
        raise UserError(
            f"There is no command {name}. {suggest(name, COMMANDS)} To train, use --config=RECIPE."
        )
    command = importlib.import_module(f"cifar_jax.cli.commands.{name}")
    command.add_arguments(parser)
    parser.set_defaults(main=command.main)
    return parser.parse_args(rest)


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
    return _Parser(
        usage="%(prog)s --config=RECIPE [--config.KEY=VALUE ...] [options]\n"
        "       %(prog)s COMMAND ...",
        description="Train an image classifier. The same command again resumes.\n"
        "Change any setting with a flag such as --config.train.epochs=5.",
        epilog=f"commands (each has --help):{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
