"""Find the image file that a table's cell names."""

import functools
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterable

from cifar_jax.data.listing import is_image
from cifar_jax.data.sources import names
from cifar_jax.data.sources.tables import image_id

# Label Studio puts eight hexadecimal digits before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"(^|/)[0-9a-f]{8}-(?=[^/]+$)")


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


class ImageIndex:
    """Images by their ids. A cell may be an id, a file's name, a path from anywhere, or a URL."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_id: dict[str, list[str]] = {}
        for image in images:
            self._by_id.setdefault(image_id(image), []).append(image)

    @functools.cached_property
    def _by_folder(self) -> dict[str, dict[str, list[str]]]:
        """The same, by the name of the folder that holds each image."""
        by_folder: dict[str, dict[str, list[str]]] = {}
        for key, namesakes in self._by_id.items():
            for image in namesakes:
                by_folder.setdefault(_parts(image)[-2], {}).setdefault(key, []).append(image)
        return by_folder

    def __contains__(self, cell: str) -> bool:
        return bool(self._lookup(cell)[1])

    def find(self, cell: str, home: str, split: str | None) -> list[str]:
        """The images that fit `cell` best, for a table of `split` in the folder `home`."""
        cell, found = self._lookup(cell)
        if "/" in cell and (folder := _parts(cell)[-2]) and folder in self._by_folder:
            # A path through a folder that we have must not lead to a namesake in another split.
            elsewhere = [image for image in found if not names.split_of(folder_of(image))]
            found = self._by_folder[folder].get(
                image_id(cell), elsewhere if len(found) == 1 else []
            )
        if split == "train" and "/" not in cell:  # test/7.png never stands in for train/7.png.
            found = [image for image in found if names.split_of(folder_of(image)) != "test"]
        if len(found) < 2:
            return found
        preferences: tuple[Callable[[str], int], ...] = (
            lambda image: _shared_folders(cell, image),
            lambda image: image.startswith(f"{home}/"),
            lambda image: names.split_of(folder_of(image)) == (split or "train"),
            lambda image: names.split_in(folder_of(image)) in (split or "train", None),
            lambda image: _parts(image)[-1] == _parts(cell)[-1],
            lambda image: image.rpartition("/")[2].startswith(cell.rpartition("/")[2]),
            lambda image: image == f"{home}/{cell}".lstrip("/"),
        )
        for preference in preferences:
            best = max(map(preference, found))
            found = [image for image in found if preference(image) == best]
        return found

    def _lookup(self, cell: str) -> tuple[str, list[str]]:
        cell = cell.replace("\\", "/")
        if found := self._by_id.get(image_id(cell)):
            return cell, found
        cell = urllib.parse.unquote(cell)
        cell = cell if is_image(cell) else cell.partition("?")[0]
        for spelling in (cell, cell.rpartition("=")[2], _UPLOAD_PREFIX.sub(r"\1", cell)):
            if found := self._by_id.get(image_id(spelling)):
                return spelling, found
        return cell, []


def _parts(path: str) -> list[str]:
    return ["", *unicodedata.normalize("NFC", path).casefold().split("/")]


def _shared_folders(cell: str, image: str) -> int:
    """How many folders, counted up from the file, two paths have in common."""
    pairs = zip(_parts(cell)[-2:0:-1], _parts(image)[-2:0:-1], strict=False)
    return [*(one == other for one, other in pairs), False].index(False)
