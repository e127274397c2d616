"""Turn the rows of label tables into labelled images, and account for images without a row."""

import collections
import dataclasses
import logging
import re
from pathlib import Path
from typing import NamedTuple

from cifar_jax.data.listing import Listing
from cifar_jax.data.sources import folders, names
from cifar_jax.data.sources.cifar_classes import CLASS_NAMES
from cifar_jax.data.sources.columns import Labels
from cifar_jax.data.sources.image_index import folder_of
from cifar_jax.data.sources.labels import Labelled
from cifar_jax.data.sources.sheets import Sheet
from cifar_jax.data.sources.tables import FOLDER
from cifar_jax.errors import UserError, suggest

logger = logging.getLogger(__name__)

_NOT_ONE_LABEL = re.compile(r"^[\[{]|[\x00-\x1f]")  # a list, or text that an open quote swallowed
_KAGGLE_CIFAR_TABLE = "trainlabels.csv"
# With this share of that table's rows naming CIFAR-10's classes, any other label is a slip.
_CIFAR_SHARE = 0.75


class _Row(NamedTuple):
    sheet: Sheet
    number: int
    split: str
    label: str
    group: str


def labelled_images(
    listing: Listing, chosen: dict[Sheet, Labels], sheets: list[Sheet], *, with_folders: bool
) -> list[Labelled]:
    """The images of the chosen tables, in the order of their paths, whatever that of the rows."""
    rows: dict[str, _Row] = {}
    for sheet, labels in chosen.items():
        _add_rows(rows, sheet, labels)
    spelling = _spellings(list(rows.values()))
    file_names = collections.Counter((r.split, i.rpartition("/")[2]) for i, r in rows.items())
    is_unique = len(file_names) == len(rows)
    images = [
        Labelled(
            row.split,
            listing.path(image),
            spelling[row.label],
            image.rpartition("/")[2] if is_unique else image,
            row.group,
        )
        for image in listing.images
        if (row := rows.get(image))
    ]
    rest = [image for image in listing.images if image not in rows]
    if with_folders:
        in_folders = _splits_in_folders(listing, rest, images)
        paths = {image.path for image in in_folders}
        images, rest = images + in_folders, [i for i in rest if listing.path(i) not in paths]
    _account_for(rest, rows, listing, sheets)
    return images


def _add_rows(rows: dict[str, _Row], sheet: Sheet, labels: Labels) -> None:
    table, unlabelled = sheet.table, 0
    for number, (label, group) in enumerate(zip(labels.values, sheet.groups(), strict=True)):
        split = sheet.stated_splits[number]
        if names.is_unlabelled(label) or (split == "test" and not label):
            unlabelled += 1
            continue
        image = sheet.image(number)
        split = split or names.split_of(folder_of(image)) or "train"
        if not label or _NOT_ONE_LABEL.search(label):
            found = f"{label[:60]!r} is not one label" if label else "the image has no label"
            raise UserError(
                f"{table.where(number)}: {found}. Give it one class, or remove the line."
            )
        row = _Row(sheet, number, split, label, group)
        if (other := rows.setdefault(image, row)) is not row:
            cell = table.rows[number][sheet.image_column]
            if other.sheet is sheet:
                raise UserError(
                    f"{table.path} has the duplicate id {cell}, on lines "
                    f"{table.lines[other.number]} and {table.lines[number]}. Keep one of them."
                )
            raise UserError(
                f"{image} is in both {other.sheet.table.where(other.number)} and "
                f"{table.where(number)}. Keep it in one, or give one table as the source."
            )
    if unlabelled:
        logger.warning("Not using %d rows of %s that have no label.", unlabelled, table.path)


def _spellings(rows: list[_Row]) -> dict[str, str]:
    """The class name for each label."""
    first = {row.label: row for row in reversed(rows)}
    if rows and Path(rows[0].sheet.name).name.lower() == _KAGGLE_CIFAR_TABLE:
        known = CLASS_NAMES[10]
        strangers = [row for row in rows if row.label.casefold() not in known]
        if not strangers:
            return {label: label.casefold() for label in first}
        if len(strangers) <= len(rows) * (1 - _CIFAR_SHARE):
            sheet, number, _, label, _ = strangers[0]
            raise UserError(
                f"{sheet.table.where(number)}: unknown class {label!r}. {suggest(label, known)}"
            )
    spelling = {label: " ".join(label.split()) for label in first}
    by_case: dict[str, str] = {}
    for label, row in sorted(first.items(), key=lambda item: item[1].number):
        name = spelling[label]
        key = name.casefold().replace("_", " ").removesuffix(".")
        if (other := by_case.setdefault(key, name)) != name:
            raise UserError(
                f"{row.sheet.table.where(row.number)}: {label!r} differs from {other!r} only in "
                "letter case or punctuation. Spell them alike, or rename one."
            )
    return spelling


def _splits_in_folders(listing: Listing, rest: list[str], images: list[Labelled]) -> list[Labelled]:
    """A split without a table may have class folders, as Tiny ImageNet's training split has."""
    tabled = {image.split for image in images}
    classes = {image.label for image in images}
    rest = [
        image
        for image in rest
        if (names.split_of(folder := folder_of(image)) or "train") not in tabled
        and ("train" not in tabled or not classes.isdisjoint(folder.split("/")[1:]))
    ]
    return folders.labelled(dataclasses.replace(listing, images=rest)) if rest else []


def _account_for(
    rest: list[str], rows: dict[str, _Row], listing: Listing, sheets: list[Sheet]
) -> None:
    """In a split's own folder, an image that no table names means that the table is cut short."""
    tables = {folder_of(image): row.sheet.table.path for image, row in rows.items()}
    rest = [
        image
        for image in rest
        if names.split_of(folder_of(image)) != "test" or folder_of(image) in tables
    ]
    if rest:
        named = {
            image
            for sheet in sheets
            for found in sheet.matches
            for image in found
            if not (sheet.is_predictions and names.split_of(folder_of(image)))
        }
        rest = [image for image in rest if image not in named]
    if homes := {row.sheet.own_folder for row in rows.values()} - {""}:
        beside = {image.partition("/")[0] for image in rest if "/" in image}
        beside -= {folder.partition("/")[0] for folder in tables}
        if others := sorted(name for name in beside if not names.is_unlabelled(name)):
            raise UserError(
                f"In {listing.root}, {min(homes)}/ has a label table, but {others[0]}/ holds other "
                f"images. Give the path of one set, such as {listing.root / min(homes)}, or take "
                f"the folders for classes with --config.data.label_column={FOLDER}."
            )
    if lost := [i for i in rest if folder_of(i) in tables and names.split_of(folder_of(i))]:
        raise UserError(
            f"{tables[folder_of(lost[0])]} has no row for {listing.path(lost[0])} "
            f"({len(lost):,} missing in all). Add the rows, or move those images out."
        )
    if rest:
        first = listing.path(rest[0])
        logger.warning("Not using %d images that no table names, such as %s.", len(rest), first)
