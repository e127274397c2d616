"""Find image files, in an order that is the same on every machine."""

import logging
import os
import re
import shlex
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp"),
    *(
        ".webp",
        ".avif",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
        ".tga",
        ".heic",
        ".heif",
        ".hif",
    ),
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What operating systems and file servers leave behind, besides names that start with a dot.
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_NOTES = (".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae")
_DIGITS = re.compile(r"([0-9]+)")


def list_images(path: str | Path) -> list[Path]:
    """One file, or all the images in and below a folder, with 2.png before 10.png."""
    path = Path(path).expanduser()
    refuse_7z(path)
    if path.is_file():
        return [path]
    if not path.is_dir():
        refuse_7z(Path(f"{path}.7z"))
        raise UserError(f"{path} does not exist. Give an image, or a folder of images.")
    images = [Path(image) for image in images_below(path)]
    if not images:
        raise UserError(f"There are no images in {path}. Give a folder of JPEG or PNG files, say.")
    return images


def images_below(folder: Path) -> list[str]:
    """The paths of the images in and below `folder`. Other files are counted in a warning."""
    files = list(_files_below(str(folder), frozenset()))
    images = [file for file in files if is_image(file)]
    others = [file for file in files if not is_image(file) and not file.lower().endswith(_NOTES)]
    if images and others:
        logger.warning("Not using %d files that are no images, such as %s.", len(others), others[0])
    return images


def _files_below(folder: str, above: frozenset[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link that leads in a circle.
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from _files_below(entry.path, above | {real})
        else:
            yield entry.path


def entries(folder: str | Path) -> list[os.DirEntry]:
    """What a folder holds, less hidden files, in natural order."""
    try:
        with os.scandir(folder) as scan:
            visible = [entry for entry in scan if not is_hidden(entry.name)]
    except OSError as error:
        raise UserError(
            f"Cannot list {folder}: {error.strerror}. Check its permissions."
        ) from error
    return sorted(visible, key=lambda entry: natural_key(entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def child(folder: Path, name: str) -> Path | None:
    """What `folder` holds under this name, in any letter case."""
    found = (Path(entry) for entry in entries(folder) if entry.name.lower() == name.lower())
    return next(found, None)


def refuse_7z(path: Path) -> None:
    if path.suffix.lower() == ".7z" and path.is_file():
        command = shlex.join(["7z", "x", str(path), f"-o{path.parent}"])
        raise UserError(f"{path} is still packed. Unpack it with 7-Zip: {command}")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def stem(path: str) -> str:
    """A file's name without an image's suffix, spelt alike in any letter case and on any system."""
    name = unicodedata.normalize("NFC", path.rpartition("/")[2]).casefold()
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def natural_key(name: str) -> tuple[list, str]:
    """Orders numbers by value and letters regardless of case."""
    parts: list = _DIGITS.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name
