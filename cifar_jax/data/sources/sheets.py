"""One label table, matched with the images that it names."""

import dataclasses
import functools
import os
import re
import unicodedata
from pathlib import Path

from cifar_jax.data.listing import Listing
from cifar_jax.data.sources import columns as choose
from cifar_jax.data.sources import names
from cifar_jax.data.sources.columns import Labels
from cifar_jax.data.sources.image_index import ImageIndex, folder_of
from cifar_jax.data.sources.tables import FOLDER, Columns, Table, plain
from cifar_jax.errors import UserError

_FEW_ROWS = 5
# How the files that our own commands write begin. Their labels are a model's guesses.
_OUR_HEADERS = (
    ["path", "label", "probability"],
    ["image", "predicted", "true"],
    ["path", "label", "finding"],
)


@dataclasses.dataclass(eq=False)
class Sheet:
    listing: Listing
    index: ImageIndex
    name: str  # the table's, within the listing
    table: Table
    columns: Columns
    image_column: int

    @functools.cached_property
    def split(self) -> str | None:
        """The split that the table's name, or its folder's, gives to its rows."""
        return names.split_of(folder_of(self.name)) or names.split_in(Path(self.name).stem)

    @functools.cached_property
    def own_folder(self) -> str:
        """The table's top folder, unless that is a split or a folder like `annotations`."""
        top = folder_of(self.name).partition("/")[0]
        is_plain = names.split_in(top) or names.is_storage(top) or names.holds_tables(top)
        return "" if is_plain else top

    @property
    def is_predictions(self) -> bool:
        said = re.search("submission|prediction", Path(self.name).stem, re.IGNORECASE)
        return bool(said) or self.table.header[:3] in _OUR_HEADERS

    @functools.cached_property
    def split_column(self) -> tuple[int, list[str]] | None:
        label = plain(self.columns.label)
        chosen = {
            i for i, heading in enumerate(self.table.header) if label and plain(heading) == label
        }
        return choose.split_column(self.table, {self.image_column, *chosen})

    @functools.cached_property
    def stated_splits(self) -> list[str | None]:
        return (
            list(self.split_column[1]) if self.split_column else [self.split] * len(self.table.rows)
        )

    @functools.cached_property
    def matches(self) -> list[list[str]]:
        """The images that each row could mean."""
        cells, home = self.table.column(self.image_column), folder_of(self.name)
        return [self.index.find(c, home, s) for c, s in zip(cells, self.stated_splits, strict=True)]

    @functools.cached_property
    def folders(self) -> Labels | None:
        """The class folder of each row's image, if the images lie in what may be such folders."""
        images = [found[0] if found else "" for found in self.matches]
        classes = class_folders(images)
        # A small split may have one class, and each class folder may have a table of its own.
        if not classes and (self.split in ("val", "test") or self.own_folder):
            classes = (class_folders(images + self.listing.images) or [])[: len(images)]
        return Labels(FOLDER, classes) if classes and any(classes) else None

    def groups(self) -> list[str]:
        if not self.columns.group or (
            self.split in ("val", "test") and not self.table.has(self.columns.group)
        ):
            return [""] * len(self.table.rows)
        column = self.columns.index("group", self.table.header, self.table.path)
        return self.table.column(column or 0)

    def free_labels(self) -> tuple[list[Labels], list[Labels]]:
        """The columns with a usual heading for labels, and all that could hold labels."""
        taken = {self.image_column, *(self.split_column or ())[:1]}
        group = plain(self.columns.group)
        taken |= {
            i for i, heading in enumerate(self.table.header) if group and plain(heading) == group
        }
        usual = choose.usual_labels(self.table, taken)
        return usual, usual or choose.possible_labels(self.table, taken)

    def labels(self, *, is_given: bool) -> Labels | None:
        """The labels of a table that stands alone. `is_given` if it is the source itself."""
        if self.columns.label:
            return self.chosen(self.columns.label)
        usual, choices = self.free_labels()
        if self.folders and not usual:  # Numbers or titles, one for each image, are no classes.
            choices = [c for c in choices if len(set(c.values)) < max(len(c.values), _FEW_ROWS)]
        if not choices:
            return self.folders
        if is_given or not self.folders:
            return choose.only_one(self.table, choices)
        # The images lie in what may be class folders, so those are a choice too.
        folders = self.folders
        if same := [choice for choice in choices if choice.values == folders.values]:
            return same[0]
        says_so = names.promises_labels(Path(self.name).stem) or any(
            plain(labels.heading) in ("label", "labels") for labels in usual
        )
        if alike := [c for c in choices if choose.sort_alike(c.values, folders.values)]:
            if not (usual and self._names_most_images()):
                return folders
            choices = alike
        elif not (says_so and self._names_most_images()):
            choices = [*choices, folders]
        labels = choose.only_one(self.table, choices)
        self._refuse_contradiction(labels, folders)
        return labels

    def chosen(self, heading: str) -> Labels | None:
        if heading == FOLDER and not self.table.has(FOLDER):
            return self.folders
        return choose.chosen_labels(self.table, heading)

    def _names_most_images(self) -> bool:
        homes = {folder_of(found[0]) for found in self.matches if found}
        there = sum(folder_of(image) in homes for image in self.listing.images)
        return 2 * len(self.matches) > there

    def _refuse_contradiction(self, labels: Labels, folders: Labels) -> None:
        """Someone has moved photos between class folders, or has corrected the table."""
        pairs = list(zip(labels.values, folders.values, strict=True))
        differing = [row for row, pair in enumerate(pairs) if all(pair) and pair[0] != pair[1]]
        classes = set(folders.values)
        if differing and 2 * sum(label in classes for label in labels.values) > len(pairs):
            label, folder = pairs[differing[0]]
            raise UserError(
                f"{self.table.where(differing[0])} gives the label {label!r} to an image in the "
                f"folder {folder}/. Choose the table with --config.data.label_column="
                f"{labels.heading}, or the folders with --config.data.label_column={FOLDER}."
            )

    def image(self, row: int) -> str:
        cell, found = self.table.rows[row][self.image_column], self.matches[row]
        if not found:
            missing = sum(not found for found in self.matches)
            raise UserError(
                f"{self.table.where(row)}: {self.listing.root} has no image with the id "
                f"{cell or repr(cell)} ({missing:,} missing in all). "
                "Restore the image or remove the line."
            )
        if len(found) > 1:
            one, other = map(self.listing.path, found[:2])
            raise UserError(
                f"{self.table.where(row)}: {cell} could be {one} or {other}. "
                "Keep one of them, or write each image's path in the table."
            )
        return found[0]


def class_folders(images: list[str]) -> list[str] | None:
    """Each image's first folder that is no split and not shared by all, if there are several."""
    paths = {}
    for folder in {folder_of(image) for image in images if image}:
        parts = [part for part in folder.split("/") if part and not names.is_storage(part)]
        splits = [part for part in parts if names.is_split(part)]
        paths[folder] = parts[parts.index(splits[0]) + 1 :] if splits else parts
    shared = len(os.path.commonprefix(list(paths.values())))  # noqa: RUF071 (these are lists)
    classes = {
        folder: unicodedata.normalize("NFKC", "".join(parts[shared : shared + 1]))
        for folder, parts in paths.items()
    }
    if len(set(classes.values()) - {""}) < 2:
        return None
    return [classes[folder_of(image)] if image else "" for image in images]
