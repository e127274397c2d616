"""What every benchmark command shares: its entry point, the machine's description and tables."""

import argparse
import contextlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from cifar_jax.errors import UserError, suggest

ROOT = Path(__file__).resolve().parent.parent
LAUNCH = (sys.executable, str(ROOT / "launch.py"))
LIBRARIES = ("jax", "flax", "optax", "numpy", "torch")


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        sys.exit('Error: this benchmark needs PyTorch. Run pip install ".[benchmark]".')
    except KeyboardInterrupt:
        sys.exit(130)


def names_from(choices: Collection[str]) -> Callable[[str], list[str]]:
    """An argparse type: some of `choices`, separated by commas."""

    def parse(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"there is no {name}. {suggest(name, choices)}")
        return names

    return parse


def above_zero(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type."""

    def number(text: str) -> Any:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"give a number above 0, not {text}")
        return kind(text)

    return number


def timing_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--seconds", type=above_zero(float), default=0.4, help="of each turn (default 0.4)")
    add("--rounds", type=above_zero(int), default=3, help="turns of each side (default 3)")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser


def machine(commit: str | None = None) -> dict[str, Any]:
    """Hardware, versions and commit. It starts neither JAX nor PyTorch."""
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    commit = commit or os.environ.get("CIFAR_JAX_COMMIT")
    return {
        "processor": f"{processor}, {cores} cores",
        "card": _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
        "versions": versions,
        "commit": commit or _output("git", "describe", "--always", "--dirty"),
    }


def describe(facts: dict[str, Any]) -> str:
    hardware = "; ".join(filter(None, [facts["card"], facts["processor"]]))
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{hardware}. {versions}. Commit {facts['commit'] or 'unknown'}."


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, labels: int = 1) -> str:
    """Markdown. The first `labels` columns are text, and the others figures."""
    rule = ["---" if column < labels else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    except (OSError, subprocess.CalledProcessError):
        return None
    return "; ".join(done.stdout.splitlines())
