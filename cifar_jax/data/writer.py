"""What a source hands its images to: they are decoded, hashed and stored a few at a time."""

import dataclasses
import itertools
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized

import numpy as np

from cifar_jax import files
from cifar_jax.data.dataset import NO_GROUP
from cifar_jax.data.decoding import Decoding, Picture
from cifar_jax.data.hashing import hash_images, hash_text
from cifar_jax.data.images import Unreadable, as_batch, chunk_length, decode_all, is_fitted, name_of
from cifar_jax.data.opening import ImageLike
from cifar_jax.data.store import NO_STAMP, Appender, Store
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_NOTES = 5
_ITSELF = 0  # The origin of an image that is no masked copy.
_TABLE = np.dtype([("row", "<i8"), ("label", "<i8"), ("origin", "<u8"), ("group", "<u8")])


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    split: str
    path: ImageLike
    label: int
    name: str
    group: str = ""


class Writer:
    def __init__(
        self, appender: Appender, rule: Decoding, stamps: Mapping[str, int], earlier: Store | None
    ) -> None:
        """A file whose stamp is found in the `earlier` store is copied from there."""
        self.image_size = rule.image_size
        self.unreadable: list[Unreadable] = []
        self._appender, self._rule, self._stamps, self._earlier = appender, rule, stamps, earlier
        self._earlier_rows = (
            dict(zip(earlier.stamps.tolist(), itertools.count())) if earlier else {}
        )
        self._earlier_rows.pop(NO_STAMP, None)
        self._pieces: list[tuple[str, int, np.ndarray, Sequence[str]]] = []

    def add(
        self,
        split: str,
        images: np.ndarray,
        labels: Sequence[int] | np.ndarray,
        names: Sequence[str] = (),
        *,
        part: int = 0,
        groups: Sequence[str] = (),
        origins: np.ndarray | None = None,
    ) -> None:
        """Add [n,H,W,C] images. A split is ordered by `part`, and then by arrival.

        `origins`, uint64 [n], are the hashes of the pictures that these are altered copies of.
        """
        batch = as_batch(images)
        self._require_room(len(batch))
        rows = self._appender.count + np.arange(len(batch))
        if is_fitted(batch, self._rule):
            step = chunk_length(self.image_size)
            for start in range(0, len(batch), step):
                few = np.ascontiguousarray(batch[start : start + step])
                self._appender.append_batch(few, hash_images(few))
        else:
            for picture in decode_all(batch, self._rule, hashed=True):
                if isinstance(picture, str):
                    raise UserError(picture)
                self._appender.append(picture, NO_STAMP)
        self._pieces.append((split, part, _table(rows, labels, groups, origins), names))

    def add_files(self, examples: Iterable[Example]) -> None:
        """Decode images in parallel, and note those that cannot be read."""
        total = ""
        if isinstance(examples, Sized):
            self._require_room(len(examples))
            total = f" of {len(examples):,}"
        added: dict[str, list[tuple[int, int, str, str]]] = {}
        last_note = time.monotonic()
        for position, (example, picture) in enumerate(self._pictures(examples)):
            if isinstance(picture, str):
                if self._stamp(example) == NO_STAMP:  # Its path, if any, is a temporary one.
                    picture = picture.replace(name_of(example.path), example.name, 1)
                place = example.split, int(example.label)
                self.unreadable.append(Unreadable(position, example.name, picture, *place))
                continue
            entry = (self._appender.count, example.label, example.group, example.name)
            added.setdefault(example.split, []).append(entry)
            self._appender.append(picture, self._stamp(example))
            if time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
                logger.info("Decoded %s%s images; later starts skip this.", f"{position:,}", total)
                last_note = time.monotonic()
        for split, entries in added.items():
            rows, labels, groups, names = zip(*entries, strict=True)
            self._pieces.append((split, 0, _table(rows, labels, groups, None), names))

    def tables(self, hashes: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
        """Each split's table and its images' names, given the `hashes` of the store's rows."""
        pieces: dict[str, list[np.ndarray]] = {}
        names: dict[str, list[str]] = {}
        for split, _, table, its_names in sorted(self._pieces, key=lambda piece: piece[:2]):
            if len(table):
                originals = table["origin"] == _ITSELF
                table["origin"][originals] = hashes[table["row"][originals]]
                pieces.setdefault(split, []).append(table)
                names.setdefault(split, []).extend(its_names)
        return {split: np.concatenate(tables) for split, tables in pieces.items()}, names

    def _pictures(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Picture | str]]:
        examples, ahead = itertools.tee(examples)
        new = (example.path for example in ahead if self._stamp(example) not in self._earlier_rows)
        decoded = decode_all(new, self._rule, hashed=True)
        for example in examples:
            if self._earlier and (row := self._earlier_rows.get(self._stamp(example))) is not None:
                yield example, self._earlier.picture(row)
            else:
                yield example, next(decoded)

    def _stamp(self, example: Example) -> int:
        is_file = isinstance(example.path, str | os.PathLike)
        return self._stamps.get(str(example.path), NO_STAMP) if is_file else NO_STAMP

    def _require_room(self, count: int) -> None:
        needed = count * self.image_size**2 * 3
        if needed > shutil.disk_usage(self._appender.folder).free:
            raise UserError(
                f"{files.cache_dir()} has no room for {needed / 1e9:.2f} GB of decoded images. "
                "Lower data.image_size, or set CIFAR_JAX_CACHE to a larger disk."
            )


def _table(
    rows: Sequence[int] | np.ndarray,
    labels: Sequence[int] | np.ndarray,
    groups: Sequence[str],
    origins: np.ndarray | None,
) -> np.ndarray:
    table = np.zeros(len(rows), _TABLE)
    table["row"], table["label"] = rows, labels
    table["origin"] = _ITSELF if origins is None else origins
    if len(groups):
        hashes = [hash_text(str(group)) if group != "" else NO_GROUP for group in groups]
        table["group"] = np.array(hashes, np.uint64)
    return table
