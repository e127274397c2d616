"""CIFAR files, NumPy's files, IDX files and digits."""

import gzip
import pickle
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from datasets import (
    CIFAR_10,
    examples,
    pixels,
    python2_pickle,
    to_planes,
    write_cifar,
    write_npz,
)

from cifar_jax.data import archives, load_dataset
from cifar_jax.data.sources import arrays as array_files
from cifar_jax.data.sources.cifar_classes import CLASS_NAMES
from cifar_jax.errors import UserError

TRAIN, TEST = examples(23), examples(7, seed=1)


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(home))
    return home


def assert_holds(split, expected):
    np.testing.assert_array_equal(pixels(split), expected[0])
    np.testing.assert_array_equal(split.labels, expected[1])
    assert split.labels.dtype == np.int32


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("binary", [False, True])
def test_cifar_as_folder_parent_or_archive(tmp_path, binary, classes):
    train = examples(123, classes=classes)
    folder = write_cifar(tmp_path / "data/cifar-x", train, TEST, binary=binary, classes=classes)
    (tmp_path / "data/other").mkdir()
    packed = [shutil.make_archive(tmp_path / "a", kind, folder.parent) for kind in ("gztar", "zip")]
    with tarfile.open(tmp_path / "backwards.tar", "w") as archive:
        for path in sorted(folder.iterdir(), reverse=True):
            archive.add(path, f"../{path.name}")
    before = sorted(tmp_path.rglob("*"))
    loaded = [load_dataset(p, 32) for p in (folder, folder.parent, *packed, archive.name)]
    for data in loaded:
        assert_holds(data.train, train)
        assert_holds(data.test, TEST)
        assert (data.class_names, data.val) == (tuple(CLASS_NAMES[classes]), None)
    assert len({data.fingerprint for data in loaded}) == 1
    assert sorted(tmp_path.rglob("*")) == before


def test_built_in_class_names_are_complete():
    assert all(len(set(names)) == count for count, names in CLASS_NAMES.items())


@pytest.mark.parametrize("protocol", ["python2", *range(6)])
@pytest.mark.parametrize("as_labels", [np.ndarray.tolist, list, lambda array: array.astype(">i2")])
def test_a_lone_pickle_from_any_python(tmp_path, protocol, as_labels):
    planes, path = to_planes(TEST[0]), tmp_path / "test_batch"
    if protocol == "python2":
        path.write_bytes(python2_pickle(planes, TEST[1]))
    else:
        batch = {b"data": np.asfortranarray(planes), b"labels": as_labels(TEST[1])}
        path.write_bytes(pickle.dumps(batch | {b"filenames": np.array([b"a"], object)}, protocol))
    data = load_dataset(path, 32)
    assert_holds(data.test, TEST)
    assert (data.train, data.class_names) == (None, tuple(CIFAR_10))


def test_a_pickle_runs_nothing(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Touches()}))
    with pytest.raises(UserError, match=r"data_batch_1.*asks to run"):
        load_dataset(tmp_path, 32)
    assert not (tmp_path / "ran").exists()


def test_batches_follow_their_numbers_and_their_own_class_names(tmp_path):
    write_cifar(tmp_path, TRAIN, binary=True, batches=12)
    (tmp_path / "batches.meta.txt").write_text("\r\n".join("abcdefghij"), "utf-8-sig")
    data = load_dataset(tmp_path, 32)
    assert_holds(data.train, TRAIN)
    assert data.class_names == tuple("abcdefghij")


def test_real_cifar(real_data):
    data = load_dataset(real_data / "cifar-10-batches-py", 32)
    assert (len(data.train), len(data.test)) == (50000, 10000)
    assert data.train.labels[:5].tolist() == [6, 9, 9, 4, 1]
    mean = pixels(data.train).mean((0, 1, 2)) / 255
    np.testing.assert_allclose(mean, [0.49139968, 0.48215841, 0.44653091], atol=1e-6)


def small_file(folder, kind):
    """A file of two records, as a source of its own."""
    part = TRAIN[0][:2], TRAIN[1][:2]
    if kind == "npz":
        return write_npz(folder / "a.npz", part, part, class_names=["a", "b"])
    write_cifar(folder / "set", part, binary=kind != "pickle", batches=1, protocol=5)
    if kind in ("binary", "pickle"):
        return next(folder.glob("set/data_batch_1*"))
    return Path(shutil.make_archive(folder / "a", kind, folder / "set"))


def outcome(path, contents):
    path.write_bytes(contents)
    try:
        return load_dataset(path, 32).fingerprint
    except UserError as error:
        assert path.name in str(error)
        return None


@pytest.mark.parametrize("kind", ["binary", "pickle", "tar", "gztar", "zip", "npz"])
def test_truncated_files_are_right_or_refused(tmp_path, kind):
    path = small_file(tmp_path, kind)
    whole = path.read_bytes()
    right = outcome(path, whole)
    lengths = {*np.random.default_rng(0).integers(len(whole), size=30), *range(0, len(whole), 512)}
    lengths = (lengths | {len(whole) - 1}) - {3073}  # A whole record is a subset.
    assert right and {outcome(path, whole[:n]) for n in lengths} - {right} == {None}


@pytest.mark.parametrize("kind", ["gztar", "zip", "npz", "pickle"])
def test_altered_files_are_right_or_refused(tmp_path, kind):
    path = small_file(tmp_path, kind)
    whole = path.read_bytes()
    right = outcome(path, whole)
    random = np.random.default_rng(0)
    outcomes = set()
    # A pickle has no checksum, so only its structure, up to the pixels, is altered.
    positions = range(60) if kind == "pickle" else [*range(0, 160, 2), *range(-400, 0, 2), 3000]
    for position in positions:
        altered = bytearray(whole)
        altered[position] ^= random.integers(1, 256)
        outcomes.add(outcome(path, altered))
    assert outcomes - {right} == {None}


def test_cifar_mistakes(tmp_path, monkeypatch):
    folder = write_cifar(tmp_path / "cifar-a", (TRAIN[0], TRAIN[1] + 1), binary=True)
    with pytest.raises(UserError, match=r"data_batch_2\.bin.*label 10"):
        load_dataset(folder, 32)
    write_cifar(tmp_path / "cifar-b", TRAIN)
    with pytest.raises(UserError, match="cifar-a, cifar-b"):
        load_dataset(tmp_path, 32)
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 20_000)
    for kind in ("gztar", "zip"):
        with pytest.raises(UserError, match="unpacks to more"):
            load_dataset(shutil.make_archive(tmp_path / "a", kind, tmp_path / "cifar-b"), 32)


@pytest.mark.parametrize(
    ("source", "message"),
    [("cifar-10", "cifar10, cifar100"), ("", "not exist"), (__file__, "layout")],
)
def test_unknown_sources(source, message):
    with pytest.raises(UserError, match=message):
        load_dataset(source, 32)


IMAGES, LABELS = TRAIN
NAMES = np.array(CIFAR_10)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": LABELS[:, None]},
        {"images": IMAGES, "labels": LABELS.astype(float), "note": np.array([None])},
        {"X": IMAGES.transpose(0, 3, 1, 2), "Y": np.eye(10)[LABELS]},
        {"train_images": np.asfortranarray(IMAGES), "train_labels": NAMES[LABELS]},
        {"arr_0": IMAGES, "arr_1": LABELS},
        {"data": IMAGES, "target": NAMES[LABELS].astype("S"), "classes": NAMES},
        {"trainX": IMAGES, "trainY": LABELS, "testX": IMAGES, "testY": -np.ones(23)},
        {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES},
    ],
)
def test_npz_spellings(tmp_path, arrays, monkeypatch):
    monkeypatch.setattr(array_files, "CHUNK_BYTES", 5 * 3072)
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    data = load_dataset(tmp_path / "a.npz", 32)
    assert_holds(data.train, TRAIN)
    assert (len(data.class_names), data.test) == (10, None)


def test_npz_with_grey_images_negatives_and_names(tmp_path):
    grey, labels = IMAGES[:3, ..., 0], [0, -1, 1]
    path = write_npz(tmp_path / "a.npz", (grey, labels), TEST, TEST, class_names=NAMES[::-1])
    data = load_dataset(path, 32)
    assert_holds(data.train, (np.stack([grey] * 3, -1), labels))
    assert_holds(data.val, TEST)
    assert data.class_names == tuple(CIFAR_10[::-1])
    assert data.val.subset(np.array([5, 2])).names() == ["5", "2"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES, "y": LABELS}, "pictures.*x_train"),
        ({"x": IMAGES, "images": IMAGES, "y": LABELS}, "Keep one"),
        ({"x": IMAGES.astype(complex), "y": LABELS}, "x.npy.*uint8"),
        ({"x": IMAGES, "y": LABELS[1:]}, "22 labels"),
        ({"x": IMAGES, "y": LABELS / 2}, "whole number"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "pickled"),
        ({"x": IMAGES, "y": LABELS, "class_names": ["a", "b"]}, "label 9"),
        ({"x": IMAGES, "y": LABELS, "class_names": ["a"] * 10}, "two classes"),
        ({"x": IMAGES, "y": LABELS, "x_val": IMAGES, "y_val": LABELS - 1}, "label -1 in its val"),
    ],
)
def test_npz_mistakes(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path / "a.npz", 32)


def test_digits_load_again_without_slow_imports():
    data = load_dataset("digits", 8)
    assert (len(data.train), len(data.test), pixels(data.train).max()) == (1438, 359, 255)
    script = (
        "import sys; from cifar_jax.data import load_dataset; "
        "print(load_dataset('digits', 8).fingerprint, "
        "*{'sklearn', 'jax', 'pyarrow', 'tensorflow_datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        data.fingerprint
    ]


def test_npz_of_wide_values_and_masked_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "CHUNK_BYTES", 5 * 3072)
    origins = np.arange(1, 24, dtype=np.uint64)
    np.savez(tmp_path / "a.npz", x=IMAGES / 255, y=LABELS, origins_train=origins)
    data = load_dataset(tmp_path / "a.npz", 32)
    np.testing.assert_allclose(pixels(data.train), IMAGES, atol=8)
    np.testing.assert_array_equal(data.train.origins, origins)


def test_a_link_is_known_by_its_own_name(tmp_path):
    write_npz(tmp_path / "a.npz", TRAIN).rename(tmp_path / "blob")
    (tmp_path / "d.npz").symlink_to(tmp_path / "blob")
    assert_holds(load_dataset(tmp_path / "d.npz", 32).train, TRAIN)


def save_arrays(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


@pytest.mark.parametrize(
    ("images", "labels"),
    [("x_train", "y_train"), ("fog", "labels"), ("X", "Y"), ("c10.1_v6_data", "c10.1_v6_labels")],
)
def test_npy_pairs_as_a_folder_or_a_file(tmp_path, images, labels):
    save_arrays(tmp_path, **{images: IMAGES, labels: LABELS})
    for source in (tmp_path, tmp_path / f"{images}.npy"):
        assert_holds(load_dataset(source, 32).train, TRAIN)


def test_npy_splits_and_class_names(tmp_path):
    save_arrays(tmp_path, x_train=IMAGES, y_train=LABELS, x_test=TEST[0], y_test=TEST[1])
    save_arrays(tmp_path, class_names=NAMES)
    for source in (tmp_path, tmp_path / "x_test.npy"):
        data = load_dataset(source, 32)
        assert_holds(data.test, TEST)
        assert data.class_names == tuple(CIFAR_10)


def test_npy_files_that_share_labels_are_a_choice(tmp_path):
    save_arrays(tmp_path, fog=IMAGES, snow=IMAGES[::-1])
    with pytest.raises(UserError, match=r"labels\.npy beside it"):
        load_dataset(tmp_path / "fog.npy", 32)
    save_arrays(tmp_path, labels=LABELS)
    with pytest.raises(UserError, match=r"fog\.npy, snow\.npy"):
        load_dataset(tmp_path, 32)
    assert_holds(load_dataset(tmp_path / "snow.npy", 32).train, (IMAGES[::-1], LABELS))


def test_npy_labels_are_not_borrowed_from_another_pair(tmp_path):
    save_arrays(tmp_path, images=IMAGES, labels=LABELS, test_images=IMAGES[::-1])
    assert load_dataset(tmp_path, 32).test is None
    with pytest.raises(UserError, match="no pair"):
        load_dataset(tmp_path / "test_images.npy", 32)


def test_idx_files(tmp_path):
    def encode(array):
        shape = np.array(array.shape, ">u4").tobytes()
        return bytes([0, 0, 8, array.ndim]) + shape + array.astype(np.uint8).tobytes()

    grey = IMAGES[..., 0]
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode(grey)))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(encode(LABELS))
    assert_holds(load_dataset(tmp_path, 32).train, (np.stack([grey] * 3, -1), LABELS))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(encode(LABELS[1:]))
    with pytest.raises(UserError, match="train-images"):
        load_dataset(tmp_path, 32)
