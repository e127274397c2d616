"""One folder per class, directly or inside train/, val/ and test/."""

import logging
import os
import re
import unicodedata
from pathlib import Path

from cifar_jax.data.cache import Example, Source, Writer
from cifar_jax.data.listing import SPLIT_NAMES, images_below, natural_key
from cifar_jax.errors import UserError, suggest

logger = logging.getLogger(__name__)

# The images below a folder, by the name of the subfolder that they are in; "" if in none.
Groups = dict[str, list[str]]


def recognise(path: Path) -> Source | None:
    images = images_below(path) if path.is_dir() else []
    if not images:
        return None
    splits = {
        split: _classes(folder, groups) for split, (folder, groups) in _splits(path, images).items()
    }
    names = splits.get("train", {name for classes in splits.values() for name in classes})
    if not names:
        raise UserError(
            f"The images in {path} have no labels. Put each class's images in a folder of its own."
        )
    number = {name: index for index, name in enumerate(sorted(names, key=natural_key))}
    start = len(str(path)) + 1
    examples = []
    for split, classes in splits.items():
        for name, members in classes.items():
            if name not in number:
                raise UserError(
                    f"{path} has the unknown class {name!r} among its {split} images, with none "
                    f"to train on. {suggest(name, number)}"
                )
            examples += [Example(split, image, number[name], image[start:]) for image in members]

    def read(writer: Writer) -> list[str]:
        writer.add_files(examples)
        return list(number)

    return Source(str(path), [example.path for example in examples], read)


def _group(folder: Path, images: list[str]) -> Groups:
    groups: Groups = {}
    start = len(str(folder)) + 1
    for image in images:
        name, separator, _ = image[start:].partition(os.sep)
        groups.setdefault(name if separator else "", []).append(image)
    return groups


def _splits(root: Path, images: list[str]) -> dict[str, tuple[Path, Groups]]:
    """Each split's folder, and the images in it."""
    top = _group(root, images)
    inside = {name: _group(root / name, top[name]) for name in top if name}
    candidates = {name: split for name in inside if (split := _split_named(name, inside[name]))}
    others = [name for name in inside if name not in candidates]
    has_classes = any(name for candidate in candidates for name in inside[candidate])
    if not candidates or (others and not has_classes):  # `train` is then a class, beside `bus`.
        _refuse_splits_inside_classes(root, inside)
        return {"train": (root, top)}
    if others and len(candidates) == 1:
        raise UserError(
            f"In {root}, {min(candidates)}/ could be a split, or a class like {others[0]}/. "
            "For a split, move the other folders out; for a class, rename it."
        )
    for name in top:
        if name not in candidates:
            _note_unused(root / name, top[name], "train, val or test")
    splits: dict[str, tuple[Path, Groups]] = {}
    for name, split in candidates.items():
        if split in splits:
            raise UserError(f"{splits[split][0]} and {root / name} are one split. Merge them.")
        # Unpacking train.zip often gives train/train/.
        folder = root / name / name if list(inside[name]) == [name] else root / name
        splits[split] = folder, _group(folder, top[name])
    return splits


def _split_named(name: str, groups: Groups) -> str | None:
    """`Valid` is a split, and so is `test_set` if it has folders in it; `test_tube` has none."""
    words = re.findall("[a-z]+", name.lower()) if any(groups) else [name.lower()]
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def _refuse_splits_inside_classes(root: Path, classes: dict[str, Groups]) -> None:
    for name, groups in classes.items():
        for folder in groups:
            if SPLIT_NAMES.get(folder.lower()) in ("val", "test"):
                raise UserError(
                    f"{root / name / folder} would be trained on, as a part of the class {name!r}. "
                    f"Lay the folders out as {folder}/CLASS/, and give the folder above that."
                )


def _classes(folder: Path, groups: Groups) -> Groups:
    if "" in groups:
        _note_unused(folder, groups[""], "class")
    classes: Groups = {}
    for name, images in groups.items():
        if name:  # macOS and Linux spell an accented letter differently.
            classes.setdefault(unicodedata.normalize("NFC", name), []).extend(images)
    return classes


def _note_unused(folder: Path, images: list[str], kind: str) -> None:
    logger.warning(
        "Not using %d images in %s: they are in no %s folder.", len(images), folder, kind
    )
