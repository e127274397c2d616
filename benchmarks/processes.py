"""Run a command, and print its wall time and peak anonymous memory.

python -m benchmarks.processes COMMAND...
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from cifar_jax.errors import UserError

POLL_SECONDS = 0.01


class Outcome(NamedTuple):
    status: int
    seconds: float
    peak_bytes: int  # of the command's own process, less mapped files; 0 except on Linux
    out: str
    err: str
    stopped: bool  # by us, at its time limit


def run(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    *,
    limit: float = float("inf"),
    grace: float = 20.0,
) -> Outcome:
    """After `limit` seconds or on Ctrl-C the command gets SIGTERM, and `grace` later SIGKILL."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        start, peak = time.perf_counter(), 0
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **(env or {})},
                process_group=0,  # so that its own children can be stopped with it
            )
        except OSError as error:
            raise UserError(f"Cannot run {command[0]}: {error.strerror}.") from error
        try:
            while process.poll() is None and time.perf_counter() - start < limit:
                peak = max(peak, _anonymous_bytes(process.pid))
                time.sleep(POLL_SECONDS)
        finally:
            if stopped := process.poll() is None:
                _stop(process, grace)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        return Outcome(process.returncode, seconds, peak, out.read(), err.read(), stopped)


def _stop(process: subprocess.Popen, grace: float) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(grace)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _anonymous_bytes(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])
    return 0


def main() -> None:
    if sys.argv[1:2] in ([], ["-h"], ["--help"]):
        print(__doc__)
        return
    outcome = run(sys.argv[1:])
    report.progress(outcome.err)
    print(f"{outcome.out}{outcome.seconds:.2f} s, peak RssAnon {outcome.peak_bytes / 1e9:.2f} GB")
    sys.exit(outcome.status)


if __name__ == "__main__":
    report.run_main(main)
