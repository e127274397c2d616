"""The MiniPlaces development kit: categories.txt, train.txt, val.txt and images/.

A class's number is its category id. Its name is its category's path less the initial, as in
`bakery/shop`: the last part alone, which the leaderboard's named form uses, is not unique.
"""

import re
from pathlib import Path

from cifar_jax.data.cache import Example, Source, Writer
from cifar_jax.data.listing import is_hidden, is_image, natural_key
from cifar_jax.data.sources.tables import read_lines
from cifar_jax.errors import UserError

_ROW = re.compile(r"(.*?[^\s,;|\"])[\s,;|\"]+(-?[0-9]{1,9})")
_PADDING = ' \t\xa0,;|"'


def recognise(path: Path) -> Source | None:
    if not path.is_dir():
        return None
    # Taken for class folders, a kit's images/ would have the classes a, b, c and so on.
    is_kits_images = path.name == "images" and any(path.glob("train/?/*/"))
    categories = _find_categories(path) or (is_kits_images and _find_categories(path.parent))
    if not categories:
        return None
    lists = {split: categories.with_name(f"{split}.txt") for split in ("train", "val", "test")}
    lists = {split: file for split, file in lists.items() if file.is_file()}
    class_names = _read_categories(categories)
    rows = {split: _read_list(file, split, len(class_names)) for split, file in lists.items()}
    _refuse_shared_images(lists, rows)
    root = _find_images(path, [name for labels in rows.values() for name in labels])
    examples = [
        Example(split, f"{root}/{name}", labels[name], name)
        for split, labels in rows.items()
        for name in sorted(labels, key=natural_key)
    ]

    def read(writer: Writer) -> list[str]:
        writer.add_files(examples)
        return class_names

    return Source(str(path), [categories, *lists.values(), *(str(e.path) for e in examples)], read)


def _find_categories(folder: Path) -> Path | None:
    for pattern in ("", "*/", "*/data/", "*/*/data/"):
        found = [
            file
            for file in sorted(folder.glob(pattern + "categories.txt"))
            if not any(map(is_hidden, file.relative_to(folder).parts))
            and (file.with_name("train.txt").is_file() or file.with_name("val.txt").is_file())
        ]
        if len(found) > 1:
            raise UserError(f"{folder} holds both {found[0]} and {found[1]}. Give one kit's path.")
        if found:
            return found[0]
    return None


def _find_images(kit: Path, names: list[str]) -> Path:
    """The folder that the lists' paths start from."""
    for root in (kit / "images", kit, *sorted(kit.glob("*/images")), kit.parent / "images"):
        if any((root / name).is_file() for name in names[:100]):
            return root
    raise UserError(f"{kit} lacks the images that its lists name. Unpack them into {kit}/images.")


def _read_rows(file: Path) -> list[tuple[int, str, int]]:
    """The line number, path and category id of each row. A title or header is passed over."""
    rows: list[tuple[int, str, int]] = []
    for number, raw in enumerate(read_lines(file), 1):
        line = raw.strip(_PADDING).replace("\\", "/")
        match = _ROW.fullmatch(line)
        is_row = re.match(r"\S*/", line) or (match and is_image(match[1]))
        if not line or line.startswith("#") or not (rows or is_row or (match and match[2] == "0")):
            continue
        if not match:
            raise UserError(
                f"{file}, line {number}: {raw[:60]!r} is not a path and a category id. "
                "Mend or remove that line."
            )
        rows.append((number, match[1], int(match[2])))
    return rows


def _read_categories(file: Path) -> list[str]:
    rows = sorted(_read_rows(file), key=lambda row: row[2])
    if not rows:
        raise UserError(f"{file} lists no category. Give each a line such as '/a/abbey 0'.")
    for expected, (line, _, category) in enumerate(rows):
        if category != expected:
            raise UserError(
                f"{file}, line {line}: found the id {category} where {expected} was due. "
                "Number the categories from 0, each once."
            )
    return [re.sub(r"^/?./", "", name).strip("/") for _, name, _ in rows]


def _read_list(file: Path, split: str, classes: int) -> dict[str, int]:
    if split == "test" and not any(_ROW.fullmatch(line.strip()) for line in read_lines(file)):
        return {}  # Paths without labels are no split.
    labels: dict[str, int] = {}
    for line, name, category in _read_rows(file):
        if name in labels:
            raise UserError(f"{file}, line {line}: {name} is a duplicate. Keep one line for it.")
        if not 0 <= category < classes:
            raise UserError(
                f"{file}, line {line}: unknown class {category}. "
                f"Use an id from categories.txt, 0 to {classes - 1}."
            )
        labels[name] = category
    if not labels:
        raise UserError(f"{file} lists no image. Give each a line such as '{split}/1.jpg 0'.")
    return labels


def _refuse_shared_images(lists: dict[str, Path], rows: dict[str, dict[str, int]]) -> None:
    for split in ("val", "test"):
        if shared := rows.get("train", {}).keys() & rows.get(split, {}).keys():
            raise UserError(
                f"{min(shared)} is in both {lists['train']} and {lists[split].name}. "
                "Keep it in one."
            )
