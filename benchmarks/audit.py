"""How much of some planted damage the audit finds, and how its search grows.

python -m benchmarks.audit planted MINIPLACES_KIT
python -m benchmarks.audit scale CIFAR_FOLDER
"""

import argparse
import csv
import io
import resource
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from cifar_jax.analysis.copies import find_copies
from cifar_jax.analysis.suspects import judge
from cifar_jax.cli.main import main as command
from cifar_jax.data import Split, fit_images, load_dataset

SHARE = 0.05
QUALITIES = (30, 50, 70, 90)
FILTERS = (Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS)


def resaved(image: Image.Image, scales: tuple[float, ...], random: np.random.Generator) -> bytes:
    scale, file = random.choice(scales), io.BytesIO()
    size = round(scale * image.width), round(scale * image.height)
    resized = image.resize(size, FILTERS[random.integers(len(FILTERS))])
    resized.save(file, "jpeg", quality=int(random.choice(QUALITIES)))
    return file.getvalue()


def planted(kit: Path, output: Path, random: np.random.Generator) -> None:
    """The kit's labelled photos as class folders, with 5% relabelled and another 5% copied."""
    photos = [
        (split, *line.split())
        for split in ("train", "val")
        for line in (kit / "data" / f"{split}.txt").read_text().splitlines()
    ]
    classes = sorted({label for *_, label in photos})
    changed, copied = random.choice(len(photos), (2, round(SHARE * len(photos))), replace=False)
    with tempfile.TemporaryDirectory() as source:
        for number, (split, name, label) in enumerate(photos):
            if number in changed:
                label = random.choice([other for other in classes if other != label])
            folder = Path(source, split, label)
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(kit / "images" / name, folder / f"{number}.jpg")
            if number in copied:
                copy = resaved(Image.open(kit / "images" / name), (0.25, 0.5, 0.75, 2), random)
                Path(source, "train", label, f"{number}.copy.jpg").write_bytes(copy)
        command(["audit", source, f"--output={output}"])
    with (output / "audit.csv").open() as file:
        rows = list(csv.DictReader(file))

    def photo(path: str) -> int:
        return int(Path(path).name.split(".")[0])

    first = [photo(row["path"]) for row in rows[: len(changed)]]
    pairs = [row for row in rows if row["finding"] == "duplicate"]
    true = sum(photo(row["path"]) == photo(row["suggestion"]) for row in pairs)
    print(f"{np.isin(changed, first).sum()} of {len(changed)} changed labels in as many first rows")
    print(f"{true} of {len(copied)} copies found, with {len(pairs) - true} other pairs")


def scale(cifar: Path, count: int, random: np.random.Generator) -> None:
    """CIFAR-10 and its upside-down images, with copies of 1%. The features are random."""
    dataset = load_dataset(str(cifar), 32)
    real = np.concatenate([split.take(np.arange(len(split))) for split in dataset.splits.values()])
    copies = [
        Image.open(io.BytesIO(resaved(Image.fromarray(pixels), (0.5, 0.75, 2), random)))
        for pixels in real[: count // 100]
    ]
    originals = np.concatenate([real, real[:, ::-1]])[: count - len(copies)]
    pixels = np.concatenate([originals, fit_images(copies, 32)])
    images = Split.from_arrays(pixels, random.integers(100, size=len(pixels)))
    features = random.standard_normal((len(images), 384), np.float32)

    start = time.perf_counter()
    found = find_copies(images)
    middle = time.perf_counter()
    judge(features, images.labels, found.group)
    end, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    hits = (found.group[len(originals) :] == found.group[: len(copies)]).sum()
    others = (found.twin[: len(originals)] >= 0).sum()
    print(f"{len(images):,} images: {hits} of {len(copies)} copies found, {others} other pairs")
    print(f"copies {middle - start:.0f} s, labels {end - middle:.0f} s, peak {peak / 1e6:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("planted", "scale"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000, help="of images, for scale")
    parser.add_argument("--output", type=Path, default="audit", help="for planted")
    args = parser.parse_args()
    random = np.random.default_rng(args.seed)
    if args.check == "planted":
        planted(args.data, args.output, random)
    else:
        scale(args.data, args.count, random)


if __name__ == "__main__":
    main()
