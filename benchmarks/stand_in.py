"""Random images, for timings and rehearsals that need no real ones."""

from pathlib import Path

import numpy as np

from cifar_jax.files import atomic, cache_dir


def random_images(*, size: int = 32, classes: int = 10, count: int = 4096) -> Path:
    """An .npz of `count` training images and 100 test images, written to the cache once."""
    path = cache_dir() / "benchmarks" / f"random-{count}x{size}-{classes}.npz"
    if not path.exists():
        images = np.random.default_rng(0).integers(0, 256, (count + 100, size, size, 3), np.uint8)
        labels = np.arange(len(images)) % classes
        with atomic(path) as draft:
            np.savez(
                draft,
                x_train=images[:count],
                y_train=labels[:count],
                x_test=images[count:],
                y_test=labels[count:],
            )
    return path
