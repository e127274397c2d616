"""Labelled images from any supported source, as NumPy arrays. See docs/data.md."""

from cifar_jax.data.dataset import Dataset, Split
from cifar_jax.data.images import fit_images, read_images
from cifar_jax.data.listing import list_images
from cifar_jax.data.sources import load_dataset
from cifar_jax.data.splits import split_dataset

__all__ = [
    "Dataset",
    "Split",
    "fit_images",
    "list_images",
    "load_dataset",
    "read_images",
    "split_dataset",
]
