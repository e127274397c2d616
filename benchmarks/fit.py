"""Which data.fit learns best, on real photos that are given other shapes.

python -m benchmarks.fit MINIPLACES RECIPE [--per-class=N] [--seeds=N] [KEY=VALUE...]

`end` puts each photo at one end of a grey canvas of 3:1. `mixed` cuts each to its own shape,
from 1:2 to 2:1. The scores are on the source's validation photos, after the last epoch.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import cifar_jax
from cifar_jax.config.overrides import override
from cifar_jax.data import load_dataset
from cifar_jax.data.splits import stratified_sample

SIDE = 128


def at_one_end(photo: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return np.pad(photo, [(0, 0), (0, 2 * SIDE), (0, 0)], constant_values=128)


def mixed_shape(photo: np.ndarray, random: np.random.Generator) -> np.ndarray:
    margin = round(SIDE * (1 - 0.5 ** random.random()) / 2)
    kept = slice(margin, SIDE - margin)
    return photo[kept] if random.random() < 0.5 else photo[:, kept]


SHAPES = {"end": at_one_end, "mixed": mixed_shape}


def write_set(source: str, shape: str, per_class: int, folder: Path) -> None:
    data, random = load_dataset(source, SIDE), np.random.default_rng(0)
    for name, split in data.splits.items():
        chosen = stratified_sample(split.labels, per_class * len(data.class_names))
        for index in np.flatnonzero(chosen):
            path = folder / name / str(split.labels[index]) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            photo = split.take(np.array([index]))[0]
            Image.fromarray(SHAPES[shape](photo, random)).save(path, quality=95)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--per-class", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    settings = dict(setting.split("=", 1) for setting in arguments.settings)
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            photos = Path(scratch, "photos")
            write_set(arguments.source, shape, arguments.per_class, photos)
            for fit in ("stretch", "pad", "crop"):
                scores = []
                for seed in range(arguments.seeds):
                    config = cifar_jax.get_config(arguments.recipe)
                    override(config, {**settings, "data.source": str(photos), "data.fit": fit})
                    config.seed, config.log.report = seed, False
                    run = cifar_jax.train(config, Path(scratch, f"{fit}-{seed}"))
                    scores.append(f"{run.history[-1]['val_accuracy']:.1%}")
                print(shape, fit, *scores, flush=True)


if __name__ == "__main__":
    main()
