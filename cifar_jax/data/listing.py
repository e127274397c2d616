"""Find image files, in an order that is the same on every machine."""

import contextlib
import dataclasses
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
    *(".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
    *(".heic", ".heif", ".hif"),
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What systems, file servers and training tools leave behind, besides names that start with a dot.
_CLUTTER = {
    *("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"),
    *("wandb", "mlruns", "lightning_logs", "node_modules"),
}
_NOTES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".html", ".xml", ".xmp", ".aae")
_DIGITS = re.compile(r"([0-9]+)")


@dataclasses.dataclass(frozen=True)
class Listing:
    """The files in and below a folder, less hidden ones and runs, by names such as `cat/1.png`."""

    root: Path
    images: list[str]
    others: list[str]

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def note_others(self) -> None:
        unused = [name for name in self.others if not name.lower().endswith(_NOTES)]
        if self.images and unused:
            first = self.path(unused[0])
            logger.warning("Not using %d files that are no images, such as %s.", len(unused), first)


def list_images(path: str | Path) -> list[Path]:
    """One file, or all the images in and below a folder, with 2.png before 10.png."""
    path = Path(path).expanduser()
    refuse_7z(path)
    if path.is_file():
        return [path]
    if not path.is_dir():
        refuse_7z(Path(f"{path}.7z"))
        raise UserError(f"{path} does not exist. Give an image, or a folder of images.")
    listing = list_files(path)
    listing.note_others()
    images = [Path(listing.path(image)) for image in listing.images]
    if not images:
        raise UserError(f"There are no images in {path}. Give a folder of JPEG or PNG files, say.")
    return images


def list_files(folder: Path) -> Listing:
    images: list[str] = []
    others: list[str] = []
    for name in _files_below(str(folder), "", frozenset()):
        (images if is_image(name) else others).append(name)
    return Listing(folder, images, others)


def _files_below(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link that leads in a circle.
        return
    inside = entries(folder)
    names = {entry.name for entry in inside}
    is_run = "config.json" in names and _describes_run(Path(folder, "config.json"))
    if above and (is_run or "pyvenv.cfg" in names):
        return
    for entry in inside:
        if not entry.is_dir():
            yield prefix + entry.name
        elif not (_illustrates_page(entry.name, names) or (is_run and entry.name == "figures")):
            yield from _files_below(entry.path, f"{prefix}{entry.name}/", above | {real})


def _describes_run(config: Path) -> bool:
    with contextlib.suppress(OSError):
        return b'"format_version"' in config.read_bytes()
    return False


def _illustrates_page(folder: str, beside: set[str]) -> bool:
    """Whether this is where a report, or a browser saving a page, put the page's pictures."""
    if folder == "figures":
        return any(name.endswith(".html") for name in beside)
    page = re.fullmatch(r"(.+)[-_.](figures|files)", folder)
    return page is not None and f"{page[1]}.html" in beside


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
