"""Tell photos from the masks, depth maps and thumbnails that are stored with them."""

import collections
import dataclasses
import logging
import re

import numpy as np

from cifar_jax.data.listing import Listing, stem
from cifar_jax.data.sources import names

logger = logging.getLogger(__name__)

_COMPANION = re.compile(
    r"(mask|seg|segmentation|gt|groundtruth|truth|label|anno|annotation|trimap|depth|thumb"
    r"|thumbnail)s?"
)
_SUFFIXED = re.compile(r"(.+?)[-_. ]([a-z]+)(?:[-_ ]?[0-9]+)?")
_PREFIXED = re.compile(r"([a-z]+)[-_. ](.+)")
_SAMPLES = 3


def without_masks(listing: Listing) -> Listing:
    """A mask is known by its twin: the photo of the same name, beside it or in another folder."""
    folders: dict[str, dict[str, list[str]]] = {}
    for image in listing.images:
        folders.setdefault(image.rpartition("/")[0], {}).setdefault(stem(image), []).append(image)
    masks = _beside_photos(listing, folders) | _in_own_folders(listing, folders)
    if not masks:
        return listing
    logger.warning(
        "Not using %d masks or other companions of photos, such as %s.",
        len(masks),
        listing.path(min(masks)),
    )
    return dataclasses.replace(listing, images=[i for i in listing.images if i not in masks])


def _beside_photos(listing: Listing, folders: dict[str, dict[str, list[str]]]) -> set[str]:
    """`x_mask.png` or `mask_x.png` beside `x.png`. Under any other word, the pixels decide."""
    marked: dict[str, list[str]] = collections.defaultdict(list)
    for stems in folders.values():
        for name, images in stems.items():
            if (match := _SUFFIXED.fullmatch(name)) and match[1] in stems:
                marked[match[2]] += images
            elif (match := _PREFIXED.fullmatch(name)) and match[2] in stems:
                marked[match[1]] += images
            elif match := re.fullmatch(r"(.*[0-9])[-_. ]([a-z]+)", name):  # 7_mask, 7_image
                twins = (f"{name[: -len(match[2])]}{word}" for word in ("image", "img", "rgb"))
                if _COMPANION.fullmatch(match[2]) and any(twin in stems for twin in twins):
                    marked[match[2]] += images
    masks: set[str] = set()
    for word, images in marked.items():
        if _COMPANION.fullmatch(word) or _are_masks(listing, images):
            masks.update(images)
    return masks


def _in_own_folders(listing: Listing, folders: dict[str, dict[str, list[str]]]) -> set[str]:
    """`masks/x.png` for `images/x.png`. The classes `mask` and `no_mask` hold photos, and stay."""
    suspects: dict[str, list[str]] = {}
    photos: dict[str, list[str]] = {}  # the folders that hold each name
    for folder, stems in folders.items():
        parts = folder.split("/")
        marks = [
            i for i, part in enumerate(parts) if any(map(_COMPANION.fullmatch, names.words(part)))
        ]
        if marks:
            home = "/".join(parts[: marks[0] + 1])
            suspects.setdefault(home, []).extend(i for images in stems.values() for i in images)
        else:
            for name in stems:
                photos.setdefault(name, []).append(folder)
    masks: set[str] = set()
    for home, images in suspects.items():
        twins = [found for image in images if (found := _twin_folders(image, photos))]
        if 2 * len(twins) <= len(images):
            continue
        parent = home.rpartition("/")[0]
        # The photos of masks/ lie in its parent, or in images/ beside it.
        near = [f.removeprefix(parent).strip("/") for f in twins[0] if f.startswith(parent)]
        if any(not f or names.is_storage(f.partition("/")[0]) for f in near) or _are_masks(
            listing, images
        ):
            masks.update(images)
    return masks


def _twin_folders(image: str, photos: dict[str, list[str]]) -> list[str]:
    name = stem(image)
    match = _SUFFIXED.fullmatch(name)
    return photos.get(name) or photos.get(match[1] if match else name, [])


def _are_masks(listing: Listing, images: list[str]) -> bool:
    """Masks are flat areas of colour. Where all the images are, as drawings are, none is a mask."""
    chosen = set(images)
    others = [image for image in listing.images if image not in chosen]
    return _all_flat(listing, images) and not _all_flat(listing, others)


def _all_flat(listing: Listing, images: list[str]) -> bool:
    from PIL import Image

    for name in images[:: max(1, len(images) // _SAMPLES)][:_SAMPLES]:
        try:
            with Image.open(listing.path(name)) as image:
                grey = np.asarray(image.convert("F").resize((64, 64), Image.Resampling.NEAREST))
        except Exception:  # Decoding will name the file and the reason.
            return False
        counts = np.sort(np.unique(grey, return_counts=True)[1])
        if counts[-8:].sum() < 0.9 * grey.size:
            return False
    return True
