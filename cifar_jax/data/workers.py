"""Call functions in fresh Python processes.

Threads decode small images no faster than one does, since Pillow then holds the GIL for most of
the time. `multiprocessing` would either fork, which is unsafe once JAX has started its threads,
or import the user's script again, which starts their training again. joblib runs ahead of a slow
caller without limit, which fills the memory, and its workers outlive a parent that is killed.
"""

import collections
import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cifar_jax.errors import UserError

MAX_WORKERS = 16
_JOBS_AHEAD_PER_WORKER = 4


class Worker:
    """A process that ends when it is closed, or when its parent dies."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )

    def call(self, function: Callable, *arguments: Any) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            pickle.dump((function, arguments), requests)
            requests.flush()
            result = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise UserError(
                f"A process that was reading data ended with status {self._process.wait()}. "
                "If memory ran out, free some or scale the largest images down."
            ) from error
        if isinstance(result, UserError):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:  # Closes the pipes, and waits.
            pass


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)


def parallel_map(function: Callable, jobs: Iterable) -> Iterator:
    """Like `map`, on every core, and never more than a few jobs ahead of the caller."""
    count = worker_count()
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def run(job: Any) -> Any:
        worker = idle.get()
        try:
            return worker.call(function, job)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as workers:
        for _ in range(count):
            idle.put(workers.enter_context(contextlib.closing(Worker())))
        pending: collections.deque[Future] = collections.deque()
        for job in jobs:
            pending.append(threads.submit(run, job))
            if len(pending) >= count * _JOBS_AHEAD_PER_WORKER:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def serve() -> None:
    """A worker's whole life: answer requests until the parent hangs up."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not end up among the replies.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), replies:
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                result = function(*arguments)
            except UserError as error:
                result = error
            pickle.dump(result, replies)
            replies.flush()
