"""From what a user typed as `data.source` to a dataset."""

from pathlib import Path

from cifar_jax.data import cache, cifar, digits, npz
from cifar_jax.data.dataset import Dataset
from cifar_jax.errors import UserError

MAX_IMAGE_SIZE = 1024


def load_dataset(source: str, image_size: int) -> Dataset:
    """Load a named set or a path, with every image square, RGB and `image_size` a side."""
    if not 1 <= image_size <= MAX_IMAGE_SIZE:
        raise UserError(f"data.image_size is {image_size}. Use 1 to {MAX_IMAGE_SIZE}.")
    return cache.load(_find(str(source)), image_size)


def _find(source: str) -> cache.Source:
    if source == "digits":
        return digits.source()
    path = Path(source).expanduser().resolve()
    if not source or not path.exists():
        raise UserError(f"{source} does not exist.")
    for layout in (npz, cifar):
        if found := layout.recognise(path):
            return found
    raise UserError(f"{source} is in no known layout.")
