"""Labelled images from any supported source, as NumPy arrays. See docs/data.md."""

from cifar_jax.data.dataset import Dataset, Split, match_classes
from cifar_jax.data.decoding import Decoding
from cifar_jax.data.images import Unreadable, fit_images, read_images
from cifar_jax.data.listing import list_images
from cifar_jax.data.loading import ARRAYS, MissingData, load_dataset
from cifar_jax.data.splits import split_dataset

__all__ = [
    "ARRAYS",
    "Dataset",
    "Decoding",
    "MissingData",
    "Split",
    "Unreadable",
    "fit_images",
    "list_images",
    "load_dataset",
    "match_classes",
    "read_images",
    "split_dataset",
]
