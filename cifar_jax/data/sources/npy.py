"""Pairs of .npy files: `x_train.npy` with `y_train.npy`, or `fog.npy` beside `labels.npy`."""

import functools
import logging
import re
from pathlib import Path

from cifar_jax.data.cache import Source
from cifar_jax.data.listing import entries, list_files
from cifar_jax.data.sources import names, tables
from cifar_jax.data.sources.arrays import ROLES, Arrays, Pairs, names_classes, pair_up
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)


def recognise(path: Path) -> Source | None:
    folder = path if path.is_dir() else path.parent
    if not (path.is_dir() or path.suffix.lower() == ".npy"):
        return None
    files = [entry.name for entry in entries(folder) if entry.name.lower().endswith(".npy")]
    if path.is_dir():
        if not files or _has_labelled_photos(folder):  # The arrays are then somebody's features.
            return None
        pairs = pair_up(folder, files) or _pairs(folder, files, files)
    else:
        pairs = _pairs(folder, [path.name], files)
    used = [name for roles in pairs.values() for name in roles.values()]
    used += filter(names_classes, files)
    if path.is_dir() and (unused := [name for name in files if name not in used]):
        logger.warning("Not using %s in %s.", ", ".join(unused), path)
    arrays = Arrays(folder, used, lambda name: (folder / name).open("rb"))
    return Source(
        str(path), [folder / name for name in used], functools.partial(arrays.write, pairs)
    )


def _has_labelled_photos(folder: Path) -> bool:
    listing = list_files(folder)
    has_table = any(map(tables.may_label, listing.others))
    return any(has_table or "/" in image for image in listing.images)


def _pairs(folder: Path, wanted: list[str], files: list[str]) -> Pairs:
    """The labels that go with each of the `wanted` files, which must be of different splits."""
    labels = {_rest(name): name for name in files if _holds_labels(name)}
    images = [name for name in wanted if not (_holds_labels(name) or names_classes(name))]
    # labels.npy serves every file, as in CIFAR-10-C, unless it belongs to images.npy.
    is_shared = all(_rest(name) or _holds_labels(name) for name in files)
    partners = {
        name: labels.get(_rest(name), labels.get("") if is_shared else None) for name in images
    }
    pairs = {
        names.split_in(name) or "train": {"images": name, "labels": partner}
        for name, partner in partners.items()
        if partner
    }
    if not pairs:
        raise UserError(
            f"{folder} has no pair of images and labels for {', '.join(wanted[:5])}. Give the file "
            "of images, with labels.npy beside it, or y_train.npy beside x_train.npy."
        )
    if len(pairs) < sum(map(bool, partners.values())):
        raise UserError(
            f"{folder} holds several sets of images: {', '.join(images)}. "
            f"Give the path of one, such as {folder / images[0]}."
        )
    return pairs


def _holds_labels(name: str) -> bool:
    return not names_classes(name) and "labels" in map(ROLES.get, names.words(name))


def _rest(name: str) -> str:
    """What a name says besides its role: the same for `v6_data.npy` and `v6_labels.npy`."""
    words = [word for word in names.words(name[:-4]) if word not in ROLES]
    return "".join(words + re.findall("[0-9]+", name))
