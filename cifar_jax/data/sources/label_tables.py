"""Images with a table of their labels: one table, or one for each split."""

import collections
import contextlib
import dataclasses
import logging
import os
import re
from pathlib import Path

from cifar_jax.data.cache import Source
from cifar_jax.data.listing import Listing, is_image, list_files, natural_key, stem
from cifar_jax.data.sources import columns as choose
from cifar_jax.data.sources import names, tables
from cifar_jax.data.sources.columns import Labels
from cifar_jax.data.sources.image_index import ImageIndex, folder_of
from cifar_jax.data.sources.labels import source_of
from cifar_jax.data.sources.masks import without_masks
from cifar_jax.data.sources.rows import labelled_images
from cifar_jax.data.sources.sheets import Sheet, class_folders
from cifar_jax.data.sources.tables import FOLDER, Columns
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

_DEPTH = 3  # as in data/train/metadata.csv
_PEEK_BYTES = 2**15
_SURELY_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")  # Other text may be anything.


def recognise(listing: Listing, columns: Columns, given: str = "") -> Source | None:
    """`given` is the table, within the listing, if the user named one as the source."""
    candidates = _candidates(listing, given)
    if not candidates:
        return None
    index = ImageIndex(listing.images)
    sheets = [s for name in candidates if (s := _open(listing, index, name, columns, given))]
    if given:
        chosen = _labelled([s for s in sheets if s.name == given], is_given=True)
    else:
        chosen = _choose([sheet for sheet in sheets if not sheet.is_predictions])
    if not chosen:
        if given or not class_folders(listing.images):
            _refuse_unused(listing, [given] if given else candidates, sheets)
        return None
    if not given and _adds_nothing_to_folders(chosen, columns):
        return None
    for sheet, labels in chosen.items():
        columns.index("image", sheet.table.header, sheet.table.path)
        logger.info("Taking the labels from %r in %s.", labels.heading[:60], sheet.name)
    images = labelled_images(listing, chosen, sheets, with_folders=not given)
    return source_of(listing.root / given, images, [sheet.table.path for sheet in chosen])


def recognise_file(table: Path, columns: Columns) -> Source | None:
    """A table as the source. Its images are where its paths lead, or in or beside its folder."""
    folder = table.parent
    rows = tables.read_table(table).rows
    paths = (cell for row in rows for cell in row if cell.startswith(("/", "../")))
    far = {
        os.path.relpath(folder / p, folder) for p in paths if is_image(p) and (folder / p).is_file()
    }
    if any(path.startswith("../") for path in far):
        return recognise(Listing(folder, sorted(far, key=natural_key), []), columns, table.name)
    listing = list_files(folder)
    if not listing.images and names.holds_tables(folder.name):
        listing = list_files(folder.parent)
    return recognise(without_masks(listing), columns, table.relative_to(listing.root).as_posix())


def _candidates(listing: Listing, given: str) -> list[str]:
    found = [
        name
        for name in listing.others
        if tables.may_label(name.rpartition("/")[2]) and name.count("/") < _DEPTH and name != given
    ]
    photos = set(map(stem, listing.images)) if found else set()
    # A file that is named after a photo is its caption or its boxes.
    return [given] * bool(given) + [n for n in found if stem(n.rpartition(".")[0]) not in photos]


def _open(
    listing: Listing, index: ImageIndex, name: str, columns: Columns, given: str
) -> Sheet | None:
    """The table of this name, if it names images."""
    path = listing.root / name
    if name != given and not _mentions_images(path, index):
        return None
    is_meant = name == given or (not given and names.promises_labels(path.stem))
    may_be_meant = not given and name.lower().endswith(_SURELY_TABLES)
    with contextlib.nullcontext() if is_meant or may_be_meant else contextlib.suppress(UserError):
        table = tables.read_table(path)
        if not (is_meant or table.has(columns.image)):  # A sample submission has its own heading.
            columns = dataclasses.replace(columns, image="")
        column = choose.image_column(table, index, columns)
        return None if column is None else Sheet(listing, index, name, table, columns, column)
    return None


def _mentions_images(path: Path, index: ImageIndex) -> bool:
    """A look at a file's start, which spares us parsing logs, licences and tables of pixels."""
    if path.suffix.lower() == ".parquet":
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line for line in file.read(_PEEK_BYTES).split("\n") if re.search(r"\w", line)]
    mentions = 0
    for line in lines[:100]:
        cells = [*re.split(r'[,;\t|"]', line), *line.split(), line.rpartition(" ")[0]]
        mentions += any(cell.strip() in index for cell in cells)
    return mentions > 0 and (path.suffix.lower() == ".json" or 4 * mentions >= len(lines[:100]))


def _choose(sheets: list[Sheet]) -> dict[Sheet, Labels]:
    """The tables of the training images, and then those of the other splits."""
    by_split = collections.defaultdict(list)
    for sheet in sheets:
        by_split[sheet.split or "train"].append(sheet)
    chosen = _best(by_split["train"], {})
    for split in ("val", "test"):
        chosen |= _best(by_split[split], chosen)
    return chosen


def _best(sheets: list[Sheet], known: dict[Sheet, Labels]) -> dict[Sheet, Labels]:
    """The order of preference is `train.csv`, `train_folds.csv`, `labels.csv`, `notes.csv`."""

    def rank(sheet: Sheet) -> tuple[bool, ...]:
        name, wanted = Path(sheet.name).stem, sheet.columns
        has_columns = all(
            sheet.table.has(heading) for heading in (wanted.label, wanted.group) if heading
        )
        is_split = sheet.split is not None
        return (
            has_columns,
            is_split,
            is_split and not names.subject(name),
            names.promises_labels(name),
        )

    for level in sorted(set(map(rank, sheets)), reverse=True):
        found = _labelled([sheet for sheet in sheets if rank(sheet) == level], known=known)
        others = {sheet: its for sheet, its in found.items() if not _lists_classes(sheet, its)}
        if others or any(
            sheet.split is None and class_folders(sheet.listing.images) for sheet in found
        ):
            found = others
        # Tables in different folders, such as one for each class, add up.
        if len({folder_of(sheet.name) for sheet in found}) < len(found):
            if all(labels.heading == FOLDER and not sheet.split for sheet, labels in found.items()):
                continue
            paths = ", ".join(str(sheet.table.path) for sheet in found)
            raise UserError(
                f"Several tables could give the labels: {paths}. Give one of them as the source."
            )
        if found:
            return found
    return {}


def _lists_classes(sheet: Sheet, labels: Labels) -> bool:
    """A table that gives each class's number a name seems to label numbered images."""
    numbers = all(map(str.isdigit, sheet.table.column(sheet.image_column)))
    return numbers and len(set(labels.values)) == len(labels.values)


def _labelled(
    sheets: list[Sheet], *, known: dict[Sheet, Labels] | None = None, is_given: bool = False
) -> dict[Sheet, Labels]:
    found = {}
    for sheet in sheets:
        if sheet.split in ("val", "test") and not is_given:
            labels = _held_out_labels(sheet, known or {})
        else:
            labels = sheet.labels(is_given=is_given)
        if labels and any(labels.values):
            found[sheet] = labels
    return found


def _held_out_labels(sheet: Sheet, known: dict[Sheet, Labels]) -> Labels | None:
    """Labels like the training images'. A competition's test.csv has none, or a filler."""
    for other, labels in known.items():
        # Tables without a header have numbers for headings, which mean little.
        is_alike = not labels.heading.isdigit() or sheet.table.header == other.table.header
        if labels.heading == FOLDER or (sheet.table.has(labels.heading) and is_alike):
            found = sheet.chosen(labels.heading)
            if found and sheet.split == "test" and _is_filler(found, labels):
                logger.warning("Not using %s: every row has the same label.", sheet.table.path)
                return None
            return found
    classes = {label for labels in known.values() for label in labels.values}
    classes = classes or set(class_folders(sheet.listing.images) or ())
    usual, choices = sheet.free_labels()
    fitting = [
        choice
        for choice in choices
        if set(choice.values) <= classes
        and not any(
            other.table.has(choice.heading) and not choice.heading.isdigit() for other in known
        )
    ]
    if fitting and not sheet.columns.label:
        return choose.only_one(sheet.table, fitting)
    return sheet.labels(is_given=False) if usual or not known or sheet.split == "val" else None


def _is_filler(labels: Labels, trained: Labels) -> bool:
    first = labels.values[0]
    is_doubtful = len(labels.values) >= 10 or first == "0" or first not in trained.values
    return set(labels.values) == {first} and is_doubtful


def _adds_nothing_to_folders(chosen: dict[Sheet, Labels], columns: Columns) -> bool:
    """Class folders that a table only describes are read as folders, with images added since."""
    if columns.group or columns.image or columns.label not in ("", FOLDER):
        return False
    for sheet, labels in chosen.items():
        if not sheet.folders:
            return False
        rows = zip(
            sheet.matches, sheet.stated_splits, labels.values, sheet.folders.values, strict=True
        )
        for found, split, label, folder in rows:
            if found and label != folder:
                return False
            if found and split not in (None, names.split_of(folder_of(found[0])) or "train"):
                return False
    return True


def _refuse_unused(listing: Listing, candidates: list[str], sheets: list[Sheet]) -> None:
    """Say why the most likely table gives no labels, where nothing else could."""
    opened = {sheet.name: sheet for sheet in sheets}
    likely = [n for n in candidates if len(candidates) == 1 or n.lower().endswith(_SURELY_TABLES)]
    likely = [n for n in likely if n not in opened or not opened[n].is_predictions]
    if not likely:
        return
    name = max(likely, key=lambda name: names.promises_labels(Path(name).stem))
    table = tables.read_table(listing.root / name)
    if name in opened:
        raise choose.no_labels(table)
    raise UserError(
        f"No column of {table.path} names images in {listing.root}: its first row is "
        f"{', '.join(table.rows[0])[:60]!r}. Put the images beside the table or in a folder there."
    )
