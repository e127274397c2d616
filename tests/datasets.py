"""Writers of small datasets in every layout, for any test to use."""

import pickle
import struct

import numpy as np
from PIL import Image

from cifar_jax.data.sources.cifar_classes import CLASS_NAMES

CIFAR_10 = CLASS_NAMES[10]


def examples(count, *, classes=10, size=32, seed=0):
    """Noisy uint8 [N,S,S,3] images whose colour tells their label, and those labels."""
    labels = np.arange(count) % classes
    colours = np.random.default_rng(classes).integers(0, 192, (classes, 1, 1, 3))
    noise = np.random.default_rng(seed).integers(0, 64, (count, size, size, 3))
    return (colours[labels] + noise).astype(np.uint8), labels


def pixels(split):
    return split.take(np.arange(len(split)))


def write_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, **options)
    return path


def tree(root, *names):
    """An image of its own at each of these paths."""
    for name, image in zip(names, examples(len(names), size=8)[0], strict=True):
        write_image(root / name, image)
    return root


def contents(data):
    """The class name of each image, by split."""
    return {
        name: [data.class_names[label] for label in split.labels]
        for name, split in data.splits.items()
    }


def python2_pickle(planes, labels):
    """A batch in the opcodes of the published files, which Python 3 does not write."""

    def string(data):
        return pickle.BINSTRING + struct.pack("<i", len(data)) + data

    def integers(*values):
        return b"".join(pickle.BININT + struct.pack("<i", value) for value in values)

    dtype = b"cnumpy\ndtype\n(" + string(b"u1") + integers(0, 1) + b"tR"
    dtype += b"(" + integers(3) + string(b"|") + b"NNN" + integers(-1, -1, 0) + b"tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n"
    array += b"(" + integers(0) + b"t" + string(b"b") + b"tR"
    array += b"(" + integers(1) + b"(" + integers(*planes.shape) + b"t" + dtype + pickle.NEWFALSE
    array += string(planes.tobytes()) + b"tb"
    return b"\x80\x02}(%b%b%b](%beu." % (
        string(b"data"),
        array,
        string(b"labels"),
        integers(*labels),
    )


def to_planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), 3072)


def write_cifar(folder, train, test=None, *, binary=False, classes=10, batches=5, protocol=4):
    """`train` and `test` are (images, labels)."""
    folder.mkdir(parents=True, exist_ok=True)
    if classes == 10:
        parts = zip(*(np.array_split(array, batches) for array in train), strict=True)
        files = {f"data_batch_{n}": part for n, part in enumerate(parts, 1)} | {"test_batch": test}
    else:
        files = {"train": train, "test": test}
    for name, part in files.items():
        if part is None:
            continue
        planes, labels = to_planes(part[0]), part[1]
        if binary:
            columns = [labels, planes] if classes == 10 else [labels // 5, labels, planes]
            np.column_stack(columns).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            batch = {"data": planes, "labels" if classes == 10 else "fine_labels": labels.tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    names = CLASS_NAMES[classes]
    if binary:
        meta = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
        (folder / meta).write_text("\n".join(names) + "\n\n")
    elif classes == 10:
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": names}, protocol))
    else:
        (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": names}, protocol))
    return folder


def write_folders(folder, images, labels, class_names=CIFAR_10):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        write_image(folder / class_names[label] / f"{number}.png", image)
    return folder


def write_kaggle(folder, images, labels, test_images=(), class_names=CIFAR_10):
    for split, members in (("train", images), ("test", test_images)):
        for number, image in enumerate(members, 1):
            write_image(folder / split / f"{number}.png", image)
    rows = [f"{number},{class_names[label]}\n" for number, label in enumerate(labels, 1)]
    (folder / "trainLabels.csv").write_text("id,label\n" + "".join(rows))
    return folder


def write_miniplaces(folder, train, val, categories, test_images=(), *, lists="data"):
    """`categories` are paths such as /a/abbey, in the order of their ids."""
    rows = {"categories": [f"{name} {number}" for number, name in enumerate(categories)]}
    for split, (images, labels) in (("train", train), ("val", val)):
        rows[split] = []
        for number, (image, label) in enumerate(zip(images, labels, strict=True), 1):
            name = f"{split}{categories[label] if split == 'train' else ''}/{number:08}.jpg"
            write_image(folder / "images" / name, image, quality=95)
            rows[split].append(f"{name} {label}")
    for number, image in enumerate(test_images, 1):
        write_image(folder / "images" / "test" / f"{number:08}.jpg", image, quality=95)
    (folder / lists).mkdir(parents=True, exist_ok=True)
    for name, lines in rows.items():
        (folder / lists / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return folder


def write_npz(path, train, val=None, test=None, class_names=None):
    arrays = {} if class_names is None else {"class_names": class_names}
    for split, part in (("train", train), ("val", val), ("test", test)):
        if part is not None:
            arrays[f"x_{split}"], arrays[f"y_{split}"] = part
    np.savez(path, **arrays)
    return path
