"""The files that commands write."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from cifar_jax.errors import UserError
from cifar_jax.files import atomic, local_path


def output_file(text: str) -> Path:
    """Outputs replace their path whole, which suits no folder, device or link."""
    path = local_path(text)
    if path.exists() and not path.is_file():
        raise UserError(f"--output={text} is a folder or a device. Name an ordinary file.")
    return path.resolve() if path.is_symlink() else path


@contextlib.contextmanager
def text_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    # surrogateescape: a file name that is not UTF-8 is written as the bytes that it has
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as out,
    ):
        yield out
