"""A stopwatch that tells compilation apart from work."""

import time
from typing import Any

import jax

_COMPILE_EVENTS = "/jax/core/compile/"  # tracing, lowering, and XLA or the cache


class Clock:
    """Seconds since the `with` block began."""

    def __enter__(self) -> "Clock":
        self._start = time.time()  # the clock that JAX's events use
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith(_COMPILE_EVENTS):
            while self._spans and self._spans[-1][0] >= start_time:  # nested inside this one
                self._spans.pop()
            self._spans.append((start_time, end_time))

    @property
    def compiling(self) -> float:
        return sum(end - start for start, end in self._spans)

    @property
    def working(self) -> float:
        return time.time() - self._start - self.compiling
