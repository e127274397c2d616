"""One folder per class, directly or inside train/, val/ and test/."""

import collections
import dataclasses
import logging
import re
import unicodedata
from pathlib import Path

from cifar_jax.data.cache import Source
from cifar_jax.data.listing import Listing
from cifar_jax.data.sources import names
from cifar_jax.data.sources.labels import Labelled, source_of
from cifar_jax.data.sources.tables import FOLDER
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

_DATE = re.compile(r"(19|20)[0-9]{2}([-_. ]?[0-9]{2}){0,2}")


@dataclasses.dataclass
class _Folder:
    """A folder that has images in or below it."""

    path: Path
    images: list[str] = dataclasses.field(default_factory=list)  # all, at any depth
    loose: int = 0  # how many of them are in no subfolder
    inside: dict[str, "_Folder"] = dataclasses.field(default_factory=dict)


def recognise(listing: Listing, *, outer: bool) -> Source | None:
    """`outer` if the user has said that the classes are the outermost folders."""
    if not listing.images:
        return None
    listing.note_others()
    images = labelled(listing, outer=outer)
    if not images:
        raise UserError(
            f"The images in {listing.root} have no labels. Put each class's images in a folder of "
            "its own, or put a CSV table beside them with the columns image and label."
        )
    return source_of(listing.root, images)


def labelled(listing: Listing, *, outer: bool = False) -> list[Labelled]:
    """The images that lie in class folders. None do if the training images do not."""
    root = _tree(listing)
    while len(root.inside) == 1 and not root.loose:  # As unpacking an archive leaves it.
        (name, only), *_ = root.inside.items()
        if not only.inside or names.is_split(name):
            break
        root = only
    splits = {split: _classes(folder, outer) for split, folder in _splits(root).items()}
    if not splits.get("train", True):
        return []
    start = len(str(root.path)) + 1
    return [
        Labelled(split, path, label, path[start:])
        for split, classes in splits.items()
        for label, images in classes.items()
        for path in map(listing.path, images)
    ]


def _tree(listing: Listing) -> _Folder:
    root = _Folder(listing.root)
    for image in listing.images:
        folder = root
        folder.images.append(image)
        for name in image.split("/")[:-1]:
            if name not in folder.inside:
                folder.inside[name] = _Folder(folder.path / name)
            folder = folder.inside[name]
            folder.images.append(image)
        folder.loose += 1
    return root


def _splits(root: _Folder) -> dict[str, _Folder]:
    """Each split's folder. That is the root itself if it holds the classes."""
    candidates = _split_folders(root)
    others = [n for n in root.inside if n not in candidates and not names.is_unlabelled(n)]
    has_classes = any(root.inside[name].inside for name in candidates)
    could_be_class = [name for name in candidates if name.lower() in ("train", "training")]
    if others and not has_classes and len(candidates) > len(could_be_class) > 0:
        _refuse_split_or_class(root, could_be_class[0], others[0])
    if not candidates or (others and not has_classes):  # `train` is then a class, beside `bus`.
        for name in candidates.keys() - could_be_class:
            _note_unused(root.inside.pop(name), "class")
        return {"train": root}
    if others and len(candidates) == 1:
        _refuse_split_or_class(root, min(candidates), others[0])
    if root.loose:
        _note_unused(root, "train, val or test", root.loose)
    splits: dict[str, _Folder] = {}
    for name, folder in root.inside.items():
        if name not in candidates:
            _note_unused(folder, "train, val or test")
            continue
        # Unpacking train.zip often gives train/train/, and some sets have train/images/.
        while len(folder.inside) == 1 and not folder.loose:
            (inner_name, inner), *_ = folder.inside.items()
            if inner_name != name and not names.is_storage(inner_name):
                break
            folder = inner
        other = splits.setdefault(candidates[name], folder)
        if other is not folder and other.inside and folder.inside:
            raise UserError(f"{other.path} and {folder.path} are one split. Merge them.")
        if other is not folder:  # One has no labels, as `test/` beside `test_labelled/`.
            splits[candidates[name]] = other if other.inside else folder
            _note_unused(folder if other.inside else other, "class")
    return splits


def _split_folders(root: _Folder) -> dict[str, str]:
    """`test_tube` is no split, unless it has folders in it or `train_tube` beside it."""
    mentions = {name: split for name in root.inside if (split := names.split_in(name))}
    subjects = collections.Counter(tuple(names.subject(name)) for name in mentions)
    return {
        name: split
        for name, split in mentions.items()
        if names.is_split(name)
        or root.inside[name].inside
        or subjects[tuple(names.subject(name))] > 1
    }


def _refuse_split_or_class(root: _Folder, name: str, other: str) -> None:
    raise UserError(
        f"In {root.path}, {name}/ could be a split, or a class like {other}/. "
        "For a split, move the other folders out; for a class, rename it."
    )


def _classes(folder: _Folder, outer: bool) -> dict[str, list[str]]:
    inside = {}
    for name, inner in folder.inside.items():
        if names.is_unlabelled(name):
            _note_unused(inner, "class")
        else:
            inside[name] = inner
    is_flat = not any(inner.inside for inner in inside.values())
    if is_flat and not outer and all(map(names.is_storage, inside)):
        return {}
    if folder.loose:
        _note_unused(folder, "class", folder.loose)
    _refuse_splits_inside_classes(inside)
    if not outer:
        _refuse_versions(folder, inside)
    classes: dict[str, list[str]] = {}
    for name, inner in inside.items():  # macOS and Linux spell an accented letter differently.
        classes.setdefault(unicodedata.normalize("NFC", name), []).extend(inner.images)
    return classes


def _refuse_splits_inside_classes(classes: dict[str, _Folder]) -> None:
    for name, folder in classes.items():
        for split, inner in folder.inside.items():
            if names.is_split(split) and names.split_in(split) != "train":
                remedy = f"Lay the folders out as {split}/CLASS/, and give the folder above that."
                if inner.inside:
                    remedy = f"If {folder.path} is the whole set, give that path."
                raise UserError(
                    f"{inner.path} would be trained on, as a part of the class {name!r}. {remedy}"
                )


def _refuse_versions(parent: _Folder, classes: dict[str, _Folder]) -> None:
    """Refuse where the classes could be one level down, as in color/cat and grayscale/cat."""
    below = {
        name: {n for n in folder.inside if not (_DATE.fullmatch(n) or names.is_storage(n))}
        for name, folder in classes.items()
    }
    uses = collections.Counter(inner for inners in (classes, *below.values()) for inner in inners)
    sets = [
        name
        for name, inners in below.items()
        if len(inners) > 1
        and (names.is_storage(name) or 2 * sum(uses[inner] > 1 for inner in inners) > len(inners))
    ]
    if sets:
        paths = ", ".join(str(classes[name].path) for name in sets[:5]) + ", ..." * (len(sets) > 5)
        raise UserError(
            f"In {parent.path}, the classes could be {_some(list(classes))}, or the folders inside "
            f"them: {_some(sorted(below[sets[0]]))}. For the inner ones, give one of these paths: "
            f"{paths}. For the outer ones, add --config.data.label_column={FOLDER}."
        )


def _some(choices: list[str]) -> str:
    return ", ".join(choices[:4]) + " and so on" * (len(choices) > 4)


def _note_unused(folder: _Folder, kind: str, count: int = 0) -> None:
    count = count or len(folder.images)
    logger.warning("Not using %d images in %s: they are in no %s folder.", count, folder.path, kind)
