"""Who may train in a run folder, with which settings, and what `--overwrite` deletes.

`check` changes nothing, so that a command can check all its folders before it claims the first.
"""

import contextlib
import errno
import platform
import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from cifar_jax.config import flatten, rules
from cifar_jax.errors import UserError
from cifar_jax.files import write_json
from cifar_jax.runs import probes
from cifar_jax.runs.folder import OWN_FILES, RunFolder
from cifar_jax.runs.migrations import FORMAT_VERSION

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# These decide where and how far a run goes, not what it learns.
FREE_KEYS = (
    "recipe",
    "devices",
    "train.max_steps",
    "train.feed",
    "train.patience",
    "train.patience_growth",
    "data.unreadable",
)
# Where these have a fingerprint, it stands in for their path.
_CONTENTS = {
    "data.source": "images",
    "data.extra": "images",
    "init_from": "weights",
    "model.name": "weights",
}


def check(folder: RunFolder, config: ConfigDict, facts: dict[str, Any], *, overwrite: bool) -> None:
    """Refuse a folder that is no run, or, unless it is to be overwritten, another run."""
    used = [name for name in OWN_FILES if (folder.path / name).exists()]
    if not used:
        return
    try:
        record = folder.record()
    except UserError as error:
        raise UserError(
            f"{folder.path} holds {used[-1]}, but is no run that this cifar_jax can open. "
            "Use another --workdir."
        ) from error
    if not overwrite and (changes := _changes(folder.config(), record, config, facts)):
        raise UserError(
            f"{folder.path} holds a run that differs in {', '.join(changes)}.\n"
            "Use another --workdir, or --overwrite to delete that run."
        )


def write_record(folder: RunFolder, config: ConfigDict, facts: dict[str, Any]) -> None:
    """Write config.json. Fingerprints of what is out of reach now, such as a parent, are kept."""
    known = folder.record()["fingerprints"] if folder.has_record() else {}
    versions = {name: metadata.version(name) for name in LIBRARIES}
    record = {
        **config.to_dict(),
        "format_version": FORMAT_VERSION,
        "versions": {"python": platform.python_version(), **versions},
        **facts,
        "fingerprints": known | facts["fingerprints"],
    }
    write_json(folder.path / "config.json", record)


def clear(folder: RunFolder) -> None:
    """Delete the run's own files, and those of its members."""
    for member in folder.members() if folder.has_record() else ():
        clear(member)
    for path in (folder.path / name for name in OWN_FILES):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """One writer at a time. The system frees the lock however the process ends."""
    lock = filelock.FileLock(folder.path / ".lock", blocking=False)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another process is training in {folder.path}. Stop it, or use another --workdir."
        ) from None
    except OSError as error:
        raise _unwritable(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def check_idle(*folders: RunFolder) -> None:
    """Refuse a folder in which, or in a member of which, another process is training."""
    for folder in folders:
        if (folder.path / ".lock").exists():
            with locked(folder):
                pass
        if folder.has_record():
            check_idle(*folder.members())


def check_file_system(folder: RunFolder) -> None:
    """Checkpoints appear by renaming a folder, and `locked` relies on flock. Try both first."""
    nearest = next(p for p in (folder.path, *folder.path.absolute().parents) if p.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=nearest) as name:
            trial = Path(name, "draft")
            trial.mkdir()
            with (trial / "lock").open("w") as file:
                _require(folder, "lock a file", "On Lustre, mount it with -o flock", _flock, file)
            remedy = "With gcsfuse, use a bucket with hierarchical namespace"
            _require(folder, "rename a folder", remedy, trial.replace, trial.with_name("whole"))
    except OSError as error:
        raise _unwritable(folder, error) from error


def _require(folder: RunFolder, what: str, remedy: str, attempt: Any, argument: Any) -> None:
    try:
        attempt(argument)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise UserError(
            f"The file system of {folder.path} cannot {what} ({error.strerror}), which training "
            f"needs. {remedy}; or train on a local disk, and copy the run afterwards."
        ) from error


def _flock(file: Any) -> None:
    with contextlib.suppress(ImportError):  # Windows locks files in another way
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _unwritable(folder: RunFolder, error: OSError) -> UserError:
    return UserError(f"Cannot write to {folder.path}: {error.strerror}. Use another --workdir.")


def _changes(
    saved: ConfigDict, record: dict[str, Any], config: ConfigDict, facts: dict[str, Any]
) -> list[str]:
    old, new = flatten(saved), flatten(config)
    compared = [key for key in facts["fingerprints"] if key in record["fingerprints"]]
    free = {*FREE_KEYS, *compared, *(key for key in new if key.startswith("log."))}
    free |= rules.unused(saved).keys()  # such as the optimizer's, where only a head was fitted
    if new["train.epochs"] > old["train.epochs"]:
        free.add("train.epochs")
    parents = Path(old["init_from"]), Path(new["init_from"])
    if parents[0].name == parents[1].name and not parents[0].exists():  # it has moved or gone
        free.add("init_from")
    changes = [
        f"{key} (was {old.get(key)!r}, now {new.get(key)!r})"
        for key in sorted({*old, *new} - free)
        if old.get(key) != new.get(key)
    ]
    changes += [
        f"the {_CONTENTS[key]} of {key}"
        for key in compared
        if facts["fingerprints"][key] != record["fingerprints"][key]
    ]
    return changes or [
        f"what the code of {key} computes"
        for key in probes.changed(record.get("probes", {}), facts["probes"])
    ]
