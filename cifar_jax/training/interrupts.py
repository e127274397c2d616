"""Ctrl-C and SIGTERM as requests, which the loop grants between steps."""

import signal
import threading
from typing import Any, NoReturn

from cifar_jax.errors import Interrupted


class Interrupts:
    """Inside the `with` block, a first signal only sets `received`; a second acts as usual."""

    def __enter__(self) -> "Interrupts":
        self.received: int | None = None
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._restore()
        if self.received and kind is None:  # it came after the last step
            raise Interrupted(self.received)

    def stop(self) -> NoReturn:
        """Grant a request, which may have come from another host."""
        raise Interrupted(self.received or signal.SIGTERM)

    def _note(self, number: int, frame: object) -> None:
        self.received = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
