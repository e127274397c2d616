"""The program: it runs a command, and turns each way of failing into a message and a status."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from cifar_jax.cli.grammar import parse
from cifar_jax.errors import Interrupted, UserError


def main(argv: Sequence[str] | None = None) -> None:
    sys.path.append(str(Path.cwd()))  # for `model.name=module:Class` beside the user
    sys.unraisablehook = _unless_after_failed_save
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        args.main(args)
        sys.stdout.flush()
    except UserError as error:
        _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        _fail(str(stop), 128 + stop.signal_number)
    except KeyboardInterrupt:
        _fail("Stopped.", 130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"Error: {error}. Check the path, its permissions and the free space.", 1)


def _unless_after_failed_save(unraisable: Any) -> None:
    """When one of Orbax's writes fails, each of the others reports that nobody is waiting."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
