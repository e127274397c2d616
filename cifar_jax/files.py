"""Where cached things live, and how files come to appear whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from cifar_jax.errors import UserError

_drafts: set[Path] = set()  # being written now


def cache_dir() -> Path:
    """The home of downloads, decoded data and compiled programs."""
    return Path(os.environ.get("CIFAR_JAX_CACHE") or platformdirs.user_cache_dir("cifar_jax"))


def local_path(text: str | Path) -> Path:
    """A path as a user typed it. Shells leave a `~` after `--flag=` alone."""
    if re.match(r"\w{2,}:/", str(text)):  # Path() would make a local folder of gs://bucket
        raise UserError(f"{text} is not a local path. Mount it, and give the mounted path.")
    return Path(text).expanduser()


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to write as a file or folder; it becomes `path` only on success."""
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}-{path.name}")
    _drafts.add(draft)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or use another path."
        ) from error
    finally:
        _discard(draft)


def discard_drafts() -> None:
    """For a process that is about to end without leaving its `atomic` blocks."""
    for draft in list(_drafts):
        _discard(draft)


def _discard(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):
        draft.unlink()
    _drafts.discard(draft)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
