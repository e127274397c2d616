"""Decoded pictures on disk: flat files that are only appended to, and then memory-mapped."""

import contextlib
from pathlib import Path

import numpy as np

from cifar_jax.data.decoding import Picture
from cifar_jax.data.depth import DeepPixels

NO_STAMP = 0
# A row of the file `records`. The stamp is that of the picture's own file, if it has one.
_RECORD = np.dtype([("hash", "<u8"), ("stamp", "<u8"), ("span", "<i8", 2), ("extent", "<f4", 4)])
_FILES = ("pixels", "planes", "records")


class Appender(contextlib.ExitStack):
    """Writes a store in `folder`. Leaving the `with` block closes its files."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.count = self.plane_count = 0
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _FILES}

    def append_batch(self, images: np.ndarray, hashes: np.ndarray) -> None:
        """uint8 [n,S,S,3] and uint64 [n]."""
        records = np.zeros(len(images), _RECORD)
        records["hash"] = hashes
        self._write(images, records)

    def append(self, picture: Picture, stamp: int) -> None:
        record, pixels = np.zeros(1, _RECORD), picture.pixels
        record["hash"], record["stamp"] = picture.hash, stamp
        if picture.extent is not None:
            record["span"] = self.plane_count, self.plane_count + pixels.shape[2]
            record["extent"] = picture.extent
            self._files["planes"].write(pixels.transpose(2, 0, 1).tobytes())
            self.plane_count += pixels.shape[2]
            pixels = np.zeros((*pixels.shape[:2], 3), np.uint8)
        self._write(pixels, record)

    def _write(self, pixels: np.ndarray, records: np.ndarray) -> None:
        self._files["pixels"].write(pixels.tobytes())
        self._files["records"].write(records.tobytes())
        self.count += len(records)


class Store:
    """Reads a store. Raises OSError or ValueError if a file is missing or cut short."""

    def __init__(self, folder: Path, count: int, plane_count: int, size: int) -> None:
        records = _map(folder / "records", _RECORD, count)
        self.pixels = _map(folder / "pixels", np.dtype(np.uint8), count, size, size, 3)
        self.hashes, self.stamps = records["hash"], records["stamp"]
        self.deep = None
        if plane_count:
            planes = _map(folder / "planes", np.dtype(np.float32), plane_count, size, size)
            self.deep = DeepPixels(planes, records["span"], records["extent"])

    def picture(self, row: int) -> Picture:
        """As it was appended."""
        if self.deep and (values := self.deep.values(row)).size:
            return Picture(values, self.deep.extents[row], int(self.hashes[row]))
        return Picture(self.pixels[row], None, int(self.hashes[row]))


def _map(path: Path, dtype: np.dtype, *shape: int) -> np.ndarray:
    if not shape[0]:  # An empty file cannot be mapped.
        return np.zeros(shape, dtype)
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))
