"""Parquet files that hold the images themselves, as the Hugging Face Hub stores them."""

import dataclasses
import functools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.data.archives import reading
from cifar_jax.data.cache import Example, Source, Writer
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.data.images import Encoded
from cifar_jax.data.sources import columns as choose
from cifar_jax.data.sources import names
from cifar_jax.data.sources.labels import as_labels, number_classes
from cifar_jax.data.sources.tables import Columns, Table
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

_SHARD = re.compile(r"(-[0-9]+-of-[0-9]+.*|[-_]?[0-9]*)\.parquet$", re.IGNORECASE)
_ROWS_AT_A_TIME = 64


@dataclasses.dataclass(frozen=True)
class _Part:
    """All of one split's files but their images."""

    files: list[Path]
    image_column: str
    class_names: dict[str, list[str]]  # of each column that Hugging Face marks as a ClassLabel
    table: Table


def recognise(origin: Path, files: list[Path], columns: Columns) -> Source | None:
    """`files` are those in `origin`, or `origin` itself."""
    files = [f for f in files if f.suffix.lower() == ".parquet" and _image_columns(f)]
    if not files:
        return None
    splits = _by_split(origin, files)
    used = [file for shards in splits.values() for file in shards]
    return Source(str(origin), used, functools.partial(_read, origin, splits, columns))


def _open(file: Path) -> Any:
    from pyarrow import parquet

    with reading(file):
        return parquet.ParquetFile(file)


def _image_columns(file: Path) -> list[str]:
    """The columns of encoded images: plain bytes, or records with a field `bytes`."""
    with _open(file) as opened:
        pattern = r"(large_)?binary|struct<(path: \w+, )?bytes: .*"
        return [f.name for f in opened.schema_arrow if re.fullmatch(pattern, str(f.type))]


def _by_split(origin: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Files are named like `data/train-00000-of-00002.parquet` or `default/train/0000.parquet`."""
    shards: dict[Path, list[Path]] = {}
    for file in files:
        shards.setdefault(file.parent / _SHARD.sub("", file.name), []).append(file)
    named = {home: split for home in shards if (split := names.split_in(home.name))}
    if len({home.parent for home in named}) < len(named) > len(set(named.values())):
        exact = {home: split for home, split in named.items() if names.is_split(home.name)}
        named = exact or named
    splits = named or dict.fromkeys(shards, "train")
    if len(set(splits.values())) < len(splits):
        choices = {home.parent for home in splits}
        choices = choices if len(choices) > 1 else {shards[home][0] for home in splits}
        raise UserError(
            f"{origin} holds several sets: {', '.join(sorted(map(str, choices)))}. "
            "Give the path of one."
        )
    for home in shards.keys() - splits.keys():
        logger.warning("Not using %s: it is no train, val or test split.", shards[home][0])
    return {split: shards[home] for home, split in splits.items()}


def _read(
    origin: Path, splits: dict[str, list[Path]], columns: Columns, writer: Writer
) -> list[str]:
    parts = {split: _read_part(files, columns) for split, files in splits.items()}
    first = parts.get("train") or next(iter(parts.values()))
    heading = _label_heading(first, columns)
    columns.index("group", first.table.header, first.table.path)
    parts = {split: part for split, part in parts.items() if heading in part.table.header}
    cells = {s: choose.chosen_labels(part.table, heading).values for s, part in parts.items()}
    known = {
        s: np.array([cell not in ("", "-1") for cell in its], bool) for s, its in cells.items()
    }
    texts = {split: np.array(cells[split], str)[known[split]] for split in parts}
    if all(np.char.isdigit(its).all() for its in texts.values()):
        texts = {
            s: as_labels(its.astype(float), f"{heading} in {origin}") for s, its in texts.items()
        }
    class_names, numbers = number_classes(str(origin), first.class_names.get(heading), texts)
    for split, part in parts.items():
        labels = np.full(len(known[split]), NEGATIVE)
        labels[known[split]] = numbers[split]
        if not known[split].all():
            logger.info("Not using %d %s images that have no label.", (~known[split]).sum(), split)
        if known[split].any():
            writer.add_files(_examples(split, part, labels, columns))
    return class_names


def _read_part(files: list[Path], columns: Columns) -> _Part:
    from pyarrow import types

    with _open(files[0]) as opened:
        schema = opened.schema_arrow
    images = _image_columns(files[0])
    if (chosen := columns.index("image", images, files[0])) is None and len(images) > 1:
        raise choose.ambiguous(files[0], "image", images)
    header = [f.name for f in schema if f.name not in images and not types.is_nested(f.type)]
    rows = []
    for file in files:
        with reading(file), _open(file) as opened:
            for record in opened.read(header).to_pylist():
                rows.append(["" if record[name] is None else str(record[name]) for name in header])
    with reading(files[0]):
        card = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = card.get("info", {}).get("features", {})
        class_names = {key: its["names"] for key, its in features.items() if "names" in its}
    table = Table(files[0], header, rows, list(range(1, len(rows) + 1)))
    return _Part(files, images[chosen or 0], class_names, table)


def _label_heading(part: _Part, columns: Columns) -> str:
    table = part.table
    if (chosen := columns.index("label", table.header, table.path)) is not None:
        return table.header[chosen]
    group = columns.index("group", table.header, table.path)
    taken = set() if group is None else {group}
    choices = (
        choose.usual_labels(table, taken)
        or [choose.chosen_labels(table, name) for name in part.class_names if name in table.header]
        or [
            labels
            for labels in choose.possible_labels(table, taken)
            if labels.heading in table.header
        ]
    )
    if not choices or not table.rows:
        raise choose.no_labels(table)
    return choose.only_one(table, choices).heading


def _examples(split: str, part: _Part, labels: np.ndarray, columns: Columns) -> Iterator[Example]:
    table = part.table
    has_groups = columns.group and table.has(columns.group)
    group = columns.index("group", table.header, table.path) if has_groups else None
    for row, (file, image) in enumerate(_images(part)):
        if labels[row] != NEGATIVE:
            record = image if isinstance(image, dict) else {"bytes": image}
            name = record.get("path") or str(row)
            encoded = Encoded(f"image {row} of {file}", record["bytes"] or b"")
            its_group = "" if group is None else table.rows[row][group]
            yield Example(split, encoded, int(labels[row]), name, its_group)


def _images(part: _Part) -> Iterator[tuple[Path, Any]]:
    for file in part.files:
        with reading(file), _open(file) as opened:
            for batch in opened.iter_batches(_ROWS_AT_A_TIME, columns=[part.image_column]):
                yield from ((file, image) for image in batch.column(0).to_pylist())
