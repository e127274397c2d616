"""The run folder: its members, and the files beside its checkpoints."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cifar_jax.config.tree import copy_of, inherit, members_of, resolve
from cifar_jax.data import Decoding
from cifar_jax.errors import UserError
from cifar_jax.files import atomic, local_path, write_json, write_text
from cifar_jax.runs.history import Epoch
from cifar_jax.runs.migrations import FORMAT_VERSION, upgrade_record

# All that training writes, and so all that --overwrite deletes. The settings go last.
OWN_FILES = (
    "summary.json",
    "report.html",
    "calibration.json",
    "figures",
    "tensorboard",
    "history.jsonl",
    "checkpoints",
    "pictures.npz",
    "preprocess.npz",
    "config.json",
)
# What config.json holds besides the settings.
FACTS = (
    "format_version",
    "versions",
    "fingerprints",
    "class_names",
    "decoding",
    "architecture",
    "probes",
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)

    def has_record(self) -> bool:
        return (self.path / "config.json").is_file()

    def record(self) -> dict[str, Any]:
        """config.json: the settings, and beside them the `FACTS`."""
        record = self._json("config.json")
        if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
            raise UserError(
                f"{self.path} is not a run folder. Give the --workdir of a training run."
            )
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer cifar_jax. Upgrade this one.")
        with _intact(self.path / "config.json"):
            return upgrade_record(record)

    def config(self) -> ConfigDict:
        settings = {key: value for key, value in self.record().items() if key not in FACTS}
        return resolve(inherit(copy_of(settings)))

    def decoding(self) -> Decoding:
        """The rule by which the run turns a picture into pixels."""
        return Decoding.from_json(self.record()["decoding"])

    def members(self) -> list["RunFolder"]:
        """The folds or seeds that the settings name and that have begun, in order.

        The folder of an array job has no settings until its runs are joined, so all of those count.
        """
        if self.has_record():
            names = list(members_of(self.config()))
        else:
            found = (path.name for path in self.path.glob("*-*"))
            names = [name for name in found if re.fullmatch(r"(fold|seed)-\d+", name)]
            names.sort(key=lambda name: int(name[5:]))
        members = (RunFolder(self.path / name) for name in names)
        return [member for member in members if member.has_record()]

    def leaves(self) -> list["RunFolder"]:
        """The folders that hold weights: this one, or those of its folds and seeds."""
        return [leaf for member in self.members() for leaf in member.leaves()] or [self]

    def summary(self) -> dict[str, Any]:
        """Empty until the run has ended."""
        return self._json("summary.json") or {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)

    def forget_ending(self) -> None:
        """The run has gone further than its summary and report, and than those of its group."""
        group = RunFolder(self.path.resolve().parent)
        with contextlib.suppress(UserError):  # the folder above need be no run
            if group.has_record() and self.path.resolve().name in members_of(group.config()):
                group.forget_ending()
        for name in ("summary.json", "report.html", "calibration.json"):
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

    def _json(self, name: str) -> Any:
        path = self.path / name
        with _intact(path):
            return json.loads(path.read_bytes()) if path.is_file() else None


@contextlib.contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is missing or damaged. Restore a copy of the run.") from error
