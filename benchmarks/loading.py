"""What it costs to get from a source to its splits, the first time and from the cache.

python -m benchmarks.loading SOURCE_OR_COUNT... [--image-size=32]

A count stands for an .npz file of that many random images of 8x8. Times are processor seconds,
those of the decoding processes included.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

from cifar_jax.config import defaults
from cifar_jax.training.data import divide, read_data


def seconds(source: str, image_size: int) -> float:
    config = defaults()
    config.data.source, config.data.image_size = source, image_size
    start = sum(os.times()[:4])
    divide(read_data(config), config)
    return sum(os.times()[:4]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--image-size", type=int, default=32)
    arguments = parser.parse_args()
    for name in arguments.sources:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CIFAR_JAX_CACHE"] = scratch
            source, size = name, arguments.image_size
            if name.isdigit():
                source, size = str(Path(scratch, "random.npz")), 8
                images = np.random.default_rng(0).integers(0, 256, (int(name), 8, 8, 3), np.uint8)
                np.savez(source, x=images, y=np.arange(len(images)) % 10)
            first, *later = (seconds(source, size) for _ in range(4))
            print(f"{name}: first {first:.2f} s, cached {min(later):.2f} s", flush=True)


if __name__ == "__main__":
    main()
