"""What the name of a folder or a table says about the images in it."""

import functools
import re

from cifar_jax.data.listing import SPLIT_NAMES

# Words that say what is stored, and nothing of what it shows.
_STORAGE = r"(image|img|picture|photo|file|data|dataset|set|split|list|part|v|jpe?g|png)s?"
_LABELS = r"(label|annotation|truth|groundtruth|metadata)s?|labell?ed|classes|ground|gt"
_JOINED = re.compile(rf"({'|'.join(SPLIT_NAMES)})({_STORAGE}|{_LABELS}|val)?")
_SHARD = re.compile(r"(image|img|part|batch|shard|chunk|fold|volume)(s|es)?[-_ ]?[0-9]+$", re.I)
_UNLABELLED = re.compile(
    r"(un|no|not)[-_ ]?(labell?ed|labels?|sorted|sup)([-_ ].*)?"
    rf"|((to|for|single)[-_ ]?)?(predict(ions?)?|inference)([-_ ]?{_STORAGE})?",
    re.I,
)


def words(name: str) -> list[str]:
    """`seg_trainImages2` has the words seg, train and images."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+", name)]


@functools.cache
def split_in(name: str) -> str | None:
    """The split that a name mentions, as `asl_alphabet_test` and `test_tube` both do."""
    matches = (_JOINED.fullmatch(word) for word in words(name))
    return next((SPLIT_NAMES[match[1]] for match in matches if match), None)


def subject(name: str) -> list[str]:
    """The words that say neither a split nor how things are stored: `tube` in `test_tube`."""
    return [
        word
        for word in words(name)
        if not (_JOINED.fullmatch(word) or re.fullmatch(f"{_STORAGE}|{_LABELS}", word))
    ]


@functools.cache
def split_of(folder: str) -> str | None:
    """The split that a path of folders lies in. `test/train` holds test photos of trains."""
    splits = (split_in(name) for name in folder.split("/") if name and is_split(name))
    return next(splits, None)


def is_split(name: str) -> bool:
    """`Valid`, `test1` and `train_images` are splits whatever they hold; `test_tube` is not."""
    return split_in(name) is not None and not subject(name)


def is_storage(name: str) -> bool:
    """Whether a folder's name, such as `images` or `HAM10000_part_2`, only says where files are."""
    return bool(re.fullmatch(r"images|imgs|data|dataset", name, re.I) or _SHARD.search(name))


def is_unlabelled(name: str) -> bool:
    return _UNLABELLED.fullmatch(name) is not None


def holds_tables(folder: str) -> bool:
    """Whether this is a folder such as `annotations`, whose images lie beside it."""
    return any(
        re.fullmatch(f"{_LABELS}|(meta|csv|split|list|table|export)s?", w) for w in words(folder)
    )


def promises_labels(name: str) -> bool:
    """Whether a table's name, unlike `metadata` or `notes`, says that it is the one to train on."""
    said = [word for word in words(name) if word != "metadata"]
    return split_in(name) is not None or any(re.fullmatch(_LABELS, word) for word in said)
