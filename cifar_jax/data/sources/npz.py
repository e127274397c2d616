"""An .npz file of images and labels."""

import functools
import logging
from pathlib import Path

from cifar_jax.data import archives
from cifar_jax.data.cache import Source, Writer
from cifar_jax.data.sources.arrays import Arrays, names_classes, pair_up
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)


def recognise(path: Path) -> Source | None:
    if path.is_file() and path.suffix.lower() == ".npz":
        return Source(str(path), [path], functools.partial(_read, path))
    return None


def _read(path: Path, writer: Writer) -> list[str]:
    with archives.open_zip(path) as archive:
        names = archive.namelist()
        pairs = pair_up(path, names)
        if sorted(names) == ["arr_0.npy", "arr_1.npy"]:  # np.savez(path, images, labels)
            pairs = {"train": {"images": "arr_0.npy", "labels": "arr_1.npy"}}
        if not pairs:
            keys = ", ".join(name.removesuffix(".npy") for name in names)
            raise UserError(
                f"{path} has the keys [{keys}]. Save images and labels in pairs: x_train and "
                "y_train, and optionally x_val and y_val, x_test and y_test."
            )
        used = {name for roles in pairs.values() for name in roles.values()}
        if unused := [name for name in names if name not in used and not names_classes(name)]:
            logger.warning("Not using %s in %s.", ", ".join(unused), path)
        return Arrays(path, names, archive.open).write(pairs, writer)
