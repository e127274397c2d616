"""The program: it runs a command, and turns each way of failing into a message and a status."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn


def main(argv: Sequence[str] | None = None) -> None:
    with _stopping_at_once():  # before any slow import
        from cifar_jax.cli.grammar import parse
        from cifar_jax.errors import Interrupted, UserError

        sys.path.append(os.getcwd())  # noqa: PTH109 (for `module:name` beside the user)
        sys.unraisablehook = _unless_after_failed_save
        try:
            args = parse(sys.argv[1:] if argv is None else argv)
            args.main(args)
            sys.stdout.flush()
        except UserError as error:
            _fail(f"Error: {error}", 1)
        except Interrupted as stop:
            _fail(str(stop), 128 + stop.signal_number)
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except OSError as error:
            _fail(f"Error: {error}. Check the path, its permissions and the free space.", 1)


@contextlib.contextmanager
def _stopping_at_once() -> Iterator[None]:
    """Ctrl-C and SIGTERM end the process, unless the training loop has taken them over.

    They raise no KeyboardInterrupt, which imports and garbage collection can swallow. Every file
    appears whole or not at all, so there is nothing to unwind.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    earlier = {number: signal.signal(number, _stop) or signal.SIG_DFL for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _stop(number: int, frame: object) -> NoReturn:
    try:
        os.write(2, b"\x1b[?25h\nStopped.\n" if os.isatty(2) else b"Stopped.\n")  # shows the cursor
        if processes := sys.modules.get("multiprocessing"):
            for worker in processes.active_children():
                worker.terminate()
        if files := sys.modules.get("cifar_jax.files"):
            files.discard_drafts()
    finally:  # whatever state the signal found those modules in
        os._exit(128 + number)


def _unless_after_failed_save(unraisable: Any) -> None:
    """When one of Orbax's writes fails, each of the others reports that nobody is waiting."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
