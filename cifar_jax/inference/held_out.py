"""Which labelled images a run may be scored on, and the name that the score goes by."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar_jax.data import Dataset, Decoding, MissingData, Split, match_classes
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.data.families import NO_PICTURES, pictures_in, relatives
from cifar_jax.data.loading import load_other
from cifar_jax.data.sources.packed import archive_around
from cifar_jax.errors import UserError
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.pictures import Pictures, pictures_of

logger = logging.getLogger(__name__)

SPLITS: tuple[str, ...] = ("test", "val", "unseen", "train")


@dataclasses.dataclass(frozen=True)
class HeldOut:
    name: str
    splits: dict[Decoding, Split]  # the same images under each member's rule
    scorers: np.ndarray  # bool [members, N]: all may score an image, except out of fold


class _Choice(NamedTuple):
    parts: tuple[str, ...]  # the source's splits, end to end
    scorers: np.ndarray  # bool [members, N], over all their images
    trained_on: int = 0  # how many are left out for that reason


def held_out(
    folders: Sequence[RunFolder],
    class_names: Sequence[str],
    data: Any = None,
    split: str | None = None,
    *,
    skip_unreadable: bool = False,
) -> HeldOut:
    """The images of `data`, by default the run's own, on which its members may be scored.

    `folders` hold the members' weights. Only the split `train` has pictures that they trained on.
    """
    settings = folders[0].record()["data"]
    if skip_unreadable or data is None:  # A file that has broken since counts as removed.
        settings["unreadable"] = "skip"
    source = settings["source"] if data is None else data
    try:
        datasets = _load(source, [folder.decoding() for folder in folders], settings)
    except UserError as error:
        if data is None and _is_gone(Path(source)):
            raise MissingData(f"The run's data, {source}, is gone. Name it with --data.") from error
        raise
    dataset = next(iter(datasets.values()))
    own = data is None or dataset.fingerprint == folders[0].record()["fingerprints"]["data.source"]
    records = [pictures_of(folder, data) for folder in folders]
    choices = _choices(dataset, records, folds=bool(settings["folds"]))
    name = _choose(choices, split, own, source)
    if name == "val" and choices[name].parts == ("train",):
        _require_shared_or_disjoint(records, folds=bool(settings["folds"]))
    return _gather(name, choices[name], datasets, class_names)


def labelled(
    rules: Sequence[Decoding],
    class_names: Sequence[str],
    data: Any,
    split: str | None = None,
    *,
    trained_on: Callable[[np.ndarray], np.ndarray],
    skip_unreadable: bool = False,
) -> HeldOut:
    """Likewise for members without a folder. `trained_on` maps hashes [N] to bool [N]."""
    datasets = _load(data, rules, {"unreadable": "skip" if skip_unreadable else "refuse"})
    present = pictures_in(*datasets[rules[0]].splits.values())
    record = Pictures(present[trained_on(present)], NO_PICTURES, NO_PICTURES)
    choices = _choices(datasets[rules[0]], [record] * len(rules), folds=False)
    name = _choose(choices, split, False, data)
    return _gather(name, choices[name], datasets, class_names)


def _is_gone(path: Path) -> bool:
    return path.is_absolute() and not (path.exists() or archive_around(path))


def _load(
    source: Any, rules: Sequence[Decoding], settings: Mapping[str, Any]
) -> dict[Decoding, Dataset]:
    """The source under each rule. Rules that differ only in their range share one reading."""
    read = functools.cache(lambda rule: load_other(source, rule, settings))
    return {
        rule: read(rule if rule.is_format_1 else Decoding(rule.image_size, rule.fit)).with_range(
            rule.value_range
        )
        for rule in rules
    }


def _choices(dataset: Dataset, records: Sequence[Pictures], folds: bool) -> dict[str, _Choice]:
    """What each split's name would score, in the order of preference."""
    splits = dataset.splits
    trained = [relatives(record.trained, splits.values()) for record in records]

    def untrained(part: str) -> _Choice:
        seen = np.isin(splits[part].origins, np.concatenate(trained))
        free = ~seen & (splits[part].labels != NEGATIVE)
        return _Choice((part,), np.tile(free, (len(records), 1)), int(seen.sum()))

    choices = {name: untrained(name) for name in SPLITS[:2] if name in splits}
    if (train := dataset.train) is None:
        return choices
    # A hold-out is known by its pixels, so it outlasts added, removed and renamed files.
    held_pictures = map(np.setdiff1d, [record.val for record in records], trained)
    held = np.array([np.isin(train.origins, pictures) for pictures in held_pictures])
    held &= train.labels != NEGATIVE
    if held.any() and (folds or "val" not in choices or not choices["val"].scorers.any()):
        choices["val"] = _Choice(("train",), held)
    choices["unseen"] = untrained("train")
    pool = _joined(dataset, ("train", "val"))
    taught = np.isin(pool.origins, np.concatenate([record.train for record in records]))
    taught &= pool.labels != NEGATIVE
    choices["train"] = _Choice(("train", "val"), np.tile(taught, (len(records), 1)))
    return choices


def _choose(choices: dict[str, _Choice], wanted: str | None, own: bool, source: Any) -> str:
    if wanted and wanted not in SPLITS:
        raise UserError(f"There is no split {wanted}. Choose from: {', '.join(SPLITS)}.")
    source = source if isinstance(source, str | Path) else "The data"
    filled = [name for name, choice in choices.items() if choice.scorers.any()]
    if not own and "val" in filled and choices["val"].parts == ("train",):
        # Other data that merely includes some of the run's hold-out is scored whole.
        new = choices["unseen"].scorers.any(0) & ~choices["val"].scorers.any(0)
        if new.any():
            filled.sort(key=lambda name: name not in ("test", "unseen"))
    if wanted == "train" and "train" not in filled and "unseen" in filled:
        return "unseen"  # The source calls them its training images, but the run did not.
    name = wanted or next((name for name in filled if own or name != "train"), None)
    if name in filled:
        return name
    remedy = f"Use --split={filled[0]}, or other --data." if filled else "Use other --data."
    if name in ("val", "test") and name in choices and choices[name].trained_on:
        raise UserError(f"{source}: the weights were trained on every {name} image. {remedy}")
    reason = "; its weights were trained on every image" * (filled == ["train"])
    raise UserError(f"{source} has no {name or 'held-out'} split for this run{reason}. {remedy}")


def _require_shared_or_disjoint(records: Sequence[Pictures], folds: bool) -> None:
    """Otherwise the score would belong neither to the ensemble nor to its folds."""
    distinct = list({record.val.tobytes(): record.val for record in records}.values())
    pictures = np.concatenate(distinct)
    if len(np.unique(pictures)) < len(pictures) or (len(distinct) > 1 and not folds):
        raise UserError(
            "These runs hold out different, overlapping validation sets, or none in common. "
            "Evaluate them one by one, or together with --split=test."
        )


def _gather(
    name: str, choice: _Choice, datasets: Mapping[Decoding, Dataset], class_names: Sequence[str]
) -> HeldOut:
    if choice.trained_on:
        message = "Leaving out %s images that the run or its ancestors trained on."
        logger.warning(message, f"{choice.trained_on:,}")
    scored = np.flatnonzero(choice.scorers.any(0))
    splits = {
        rule: match_classes(
            _joined(data, choice.parts).subset(scored), data.class_names, class_names
        )
        for rule, data in datasets.items()
    }
    return HeldOut(name, splits, choice.scorers[:, scored])


def _joined(dataset: Dataset, parts: Sequence[str]) -> Split:
    return functools.reduce(Split.join, [dataset.splits[p] for p in parts if p in dataset.splits])
