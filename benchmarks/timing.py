"""Time several sides in turns, so that a machine whose speed drifts treats them alike."""

import math
import resource
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

Name = TypeVar("Name")
# Does its work so many times, and returns only when the device has finished.
Work = Callable[[int], object]


def repeated(function: Callable[[], object]) -> Work:
    """The `Work` of a function that waits for its own result."""

    def work(times: int) -> None:
        for _ in range(times):
            function()

    return work


def stopwatch(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def alternate(
    sides: Mapping[Name, Work], *, seconds: float, rounds: int, rivals: Collection[Name] = ()
) -> dict[Name, float]:
    """Each side's median seconds for one repeat, over `rounds` turns of about `seconds`.

    Of `rivals` only the fastest matters, so those that fall far behind it stop early.
    """
    for work in sides.values():
        work(1)  # compiles and allocates
    repeats = dict.fromkeys(sides, 1)
    samples: dict[Name, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):  # the first is dropped: the heap grows for a few steps
        for name, work in sides.items():
            judged = name in rivals and len(samples[name]) > 1
            if judged and min(samples[name]) > 1.25 * min(min(samples[r]) for r in rivals):
                continue
            _wait_until_idle()
            # A turn that proves too short is only more warm-up.
            while (elapsed := _turn(work, repeats[name])) < seconds / 2:
                repeats[name] = math.ceil(repeats[name] * min(seconds / elapsed, 100))
            samples[name].append(elapsed / repeats[name])
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def _turn(work: Work, repeats: int) -> float:
    """A turn in which the heap grew is taken again: it timed the system's zeroing of new pages."""
    for _ in range(3):
        before, elapsed = _peak_memory(), stopwatch(lambda: work(repeats))
        if _peak_memory() < 1.005 * before:
            break
    return elapsed


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _wait_until_idle(interval: float = 0.02, most: int = 25) -> None:
    """Thread pools spin for a while after their work, on cores that the next side needs."""
    for _ in range(most):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 10:
            return
