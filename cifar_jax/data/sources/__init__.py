"""From what a user typed as `data.source` to a dataset."""

import os
from pathlib import Path

from cifar_jax.config.settings import DOWNLOADS, NAMED_SOURCES
from cifar_jax.data import cache
from cifar_jax.data.listing import SPLIT_NAMES, entries, is_image, refuse_7z, subfolders
from cifar_jax.data.sources import cifar, digits, download, folders, kaggle, miniplaces, npz, tfds
from cifar_jax.errors import UserError

_LAYOUTS = (npz, kaggle, cifar, miniplaces)  # Each is known by a file's name.


def find(
    source: str, *, image_column: str = "", label_column: str = "", group_column: str = ""
) -> cache.Source:
    if source == "digits":
        return digits.source()
    if source in DOWNLOADS:
        return download.source(source)
    if source.startswith(tfds.PREFIX):
        return tfds.source(source.removeprefix(tfds.PREFIX))
    try:
        # Links stay as they are, since a file's name tells its layout.
        path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100
        if not source or not path.exists():
            raise UserError(
                f"The data source {source!r} does not exist. "
                f"Give a path, or one of {', '.join(NAMED_SOURCES)} and tfds:NAME."
            )
        return _recognise(path)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot read {source}: {error}. Check the path.") from error


def _recognise(path: Path) -> cache.Source:
    refuse_7z(path)
    for layout in _LAYOUTS:
        if found := layout.recognise(path):
            return found
    if inner := _wrapped(path):
        return _recognise(inner)
    if found := folders.recognise(path):
        return found
    refuse_7z(path / "train.7z")
    raise UserError(
        f"{path} holds no data in a known layout. Give CIFAR batches or their archive, Kaggle's "
        "folder, the MiniPlaces kit, one folder of images per class, or an .npz file."
    )


def _wrapped(path: Path) -> Path | None:
    """The only folder in `path`, as unpacking an archive leaves it, unless it is a lone class."""
    inside = subfolders(path) if path.is_dir() else []
    if len(inside) != 1 or inside[0].name.lower() in SPLIT_NAMES:
        return None
    is_class = not subfolders(inside[0]) and any(is_image(file.name) for file in entries(inside[0]))
    return None if is_class or path.resolve().is_relative_to(inside[0].resolve()) else inside[0]
