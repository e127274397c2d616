"""The run folder: who may write to it, and the files beside its checkpoints."""

import contextlib
import json
import platform
import re
import shutil
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from cifar_jax.config import flatten, resolve
from cifar_jax.errors import UserError
from cifar_jax.files import atomic, local_path, write_json, write_text
from cifar_jax.runs.history import Epoch

FORMAT_VERSION = 1
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# All that training writes, and so all that --overwrite deletes. The settings go last.
OWN_FILES = (
    "summary.json",
    "report.html",
    "figures",
    "tensorboard",
    "history.jsonl",
    "checkpoints",
    "preprocess.npz",
    "config.json",
)
# These decide where and how far a run goes, not what it learns. The fingerprint stands in for
# the data's paths.
FREE_KEYS = ("devices", "train.max_steps", "train.feed", "data.source", "data.extra")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)

    def record(self) -> dict[str, Any]:
        """config.json: the settings, and beside them facts about the data and the software."""
        record = self._json("config.json")
        if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
            raise UserError(
                f"{self.path} is not a run folder. Give the --workdir of a training run."
            )
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer cifar_jax. Upgrade this one.")
        return record

    def config(self) -> ConfigDict:
        facts = ("format_version", "versions", "fingerprints", "class_names")
        return resolve({key: value for key, value in self.record().items() if key not in facts})

    def members(self) -> list["RunFolder"]:
        """The folds or seeds directly inside, in order."""
        found = [p for p in self.path.glob("*-*") if re.fullmatch(r"(fold|seed)-\d+", p.name)]
        found.sort(key=lambda path: int(path.name[5:]))
        return [RunFolder(path) for path in found if (path / "config.json").exists()]

    def leaves(self) -> list["RunFolder"]:
        """The folders that hold weights: this one, or those of its folds and seeds."""
        members = [] if (self.path / "preprocess.npz").exists() else self.members()
        return [leaf for member in members for leaf in member.leaves()] or [self]

    def summary(self) -> dict[str, Any]:
        """Empty until the run has ended."""
        return self._json("summary.json") or {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)

    def forget_ending(self) -> None:
        """The run has gone further than its summary and report."""
        for name in ("summary.json", "report.html"):
            (self.path / name).unlink(missing_ok=True)

    def history(self) -> list[Epoch]:
        path = self.path / "history.jsonl"
        with _intact(path):
            lines = path.read_bytes().splitlines() if path.exists() else []
            return [json.loads(line) for line in lines if line.strip()]

    def write_history(self, history: list[Epoch]) -> None:
        write_text(self.path / "history.jsonl", "".join(json.dumps(e) + "\n" for e in history))

    def preprocess_arrays(self) -> dict[str, np.ndarray]:
        path = self.path / "preprocess.npz"
        with _intact(path), np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)

    def write_preprocess_arrays(self, arrays: dict[str, Any]) -> None:
        with atomic(self.path / "preprocess.npz") as draft:
            np.savez(draft, **arrays)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time. The system frees the lock however the process ends."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or use another --workdir."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Use another --workdir."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def claim(
        self,
        config: ConfigDict,
        class_names: tuple[str, ...],
        fingerprints: dict[str, str],
        *,
        overwrite: bool,
    ) -> None:
        """Record the settings, unless the folder holds a run with other ones."""
        used = [name for name in OWN_FILES if (self.path / name).exists()]
        if used:
            try:
                record = self.record()
            except UserError as error:
                raise UserError(
                    f"{self.path} holds {used[-1]}, but is no run that this cifar_jax can open. "
                    "Use another --workdir."
                ) from error
        if overwrite:
            self._clear()
        elif used:
            self._refuse_changes(config, record["fingerprints"], fingerprints)
        versions = {name: metadata.version(name) for name in LIBRARIES}
        facts = {
            "format_version": FORMAT_VERSION,
            "versions": {"python": platform.python_version(), **versions},
            "fingerprints": fingerprints,
            "class_names": class_names,
        }
        write_json(self.path / "config.json", {**config.to_dict(), **facts})

    def _refuse_changes(
        self, config: ConfigDict, old_data: dict[str, str], new_data: dict[str, str]
    ) -> None:
        old, new = flatten(self.config()), flatten(config)
        for settings in (old, new):  # the parent may have moved, or be gone
            settings["init_from"] = Path(settings["init_from"]).name
        changes = [
            f"{key} (was {old.get(key)!r}, now {new.get(key)!r})"
            for key in sorted({*old, *new} - {"recipe"})
            if old.get(key) != new.get(key) and not (key in FREE_KEYS or key.startswith("log."))
        ]
        changes += [
            f"the images of {key}" for key in new_data if new_data[key] != old_data.get(key)
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a run that differs in {', '.join(changes)}.\n"
                "Use another --workdir, or --overwrite to delete that run."
            )

    def _clear(self) -> None:
        with contextlib.ExitStack() as locks:
            for member in self.members():  # all of them first: one may be training
                locks.enter_context(member.locked())
            for member in self.members():
                member.record()
                member._clear()
        for path in (self.path / name for name in OWN_FILES):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _json(self, name: str) -> Any:
        path = self.path / name
        with _intact(path):
            return json.loads(path.read_bytes()) if path.is_file() else None


@contextlib.contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is missing or damaged. Restore a copy of the run.") from error
