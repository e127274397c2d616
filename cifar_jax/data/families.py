"""A family is the images that must stay on one side of a split: copies, and those of one group."""

from collections.abc import Iterable

import numpy as np

from cifar_jax.data.dataset import NO_GROUP, Split

NO_PICTURES = np.zeros(0, np.uint64)


def family_numbers(origins: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """int [N], equal for images that any chain of copies and groups connects."""
    picture = np.unique(origins, return_inverse=True)[1]
    grouped = groups != NO_GROUP
    if not grouped.any():
        return picture
    from scipy.sparse import coo_array, csgraph

    # A graph whose nodes are the pictures and then the groups, with an edge for each image.
    group = len(origins) + np.unique(groups[grouped], return_inverse=True)[1]
    nodes = group.max() + 1
    edges = coo_array((np.ones(len(group)), (picture[grouped], group)), shape=(nodes, nodes))
    return csgraph.connected_components(edges, directed=False)[1][picture]


def relatives(pictures: np.ndarray, splits: Iterable[Split]) -> np.ndarray:
    """The hashes `pictures`, and those of the images in `splits` that share a family with one."""
    splits = list(splits)
    if not any((split.groups != NO_GROUP).any() for split in splits):
        return pictures
    origins = np.concatenate([split.origins for split in splits])
    family = family_numbers(origins, np.concatenate([split.groups for split in splits]))
    return np.append(pictures, origins[np.isin(family, family[np.isin(origins, pictures)])])


def pictures_in(*splits: Split | None) -> np.ndarray:
    """uint64: the hash of each picture that these splits show, once."""
    origins = np.concatenate([NO_PICTURES, *(split.origins for split in splits if split)])
    return np.unique(origins, return_counts=True)[0]  # With counts, NumPy sorts, which is faster.


def without(split: Split | None, pictures: np.ndarray) -> Split | None:
    """The split less these pictures, or None if nothing is left."""
    if split is None or not (unwanted := np.isin(split.origins, pictures)).any():
        return split
    return split.subset(~unwanted) or None
