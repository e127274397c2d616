import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from datasets import examples, pixels, write_folders, write_image, write_npz
from PIL import Image

from cifar_jax.data import ARRAYS, Decoding, MissingData, cache, images, load_dataset
from cifar_jax.errors import UserError

IMAGES, LABELS = examples(12, classes=2, size=8)


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(home))
    return home


@pytest.fixture
def decoded(monkeypatch):
    """The images that have been decoded so far."""
    calls, decode = [], images.decode
    monkeypatch.setattr(images, "worker_count", lambda: 1)
    monkeypatch.setattr(images, "decode", lambda *a, **k: calls.append(a[0]) or decode(*a, **k))
    return calls


def test_a_hash_depends_on_the_pixels_alone(tmp_path):
    photo = Image.fromarray(IMAGES[0]).resize((200, 120))
    (tmp_path / "a").mkdir()
    photo.save(tmp_path / "a" / "1.jpg")
    with Image.open(tmp_path / "a" / "1.jpg") as opened:
        same = np.array(opened)
    write_image(tmp_path / "a" / "2.png", np.dstack([same, np.full((120, 200), 255, np.uint8)]))
    write_image(tmp_path / "b" / "3.bmp", same)
    expected = load_dataset((same[None], [0]), 8).train.hashes[0]
    for rule in (4, 64, Decoding(8, "pad"), Decoding.format_1(8)):
        assert load_dataset(tmp_path, rule).train.hashes.tolist() == [expected] * 3
    same[0, 0, 0] ^= 1
    assert load_dataset((same[None], [0]), 8).train.hashes[0] != expected


def test_hashes_are_the_same_in_every_release():
    ramp = np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3)
    assert [load_dataset((ramp, [0]), size).train.hashes[0] for size in (4, 5)] == [
        0x13D4D811C2623288
    ] * 2


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_only_added_and_changed_files_are_decoded_again(tmp_path, cache_home, decoded, dtype):
    grey = IMAGES[..., 0].astype(dtype)
    write_folders(tmp_path, grey[:10], LABELS[:10], "ab")
    load_dataset(tmp_path, 8)
    decoded.clear()
    new = [write_image(tmp_path / "a" / name, grey[11]) for name in ("4.png", "10.png")]
    (tmp_path / "b" / "1.png").unlink()
    data = load_dataset(tmp_path, 8)
    assert decoded == list(map(str, new))
    np.testing.assert_array_equal(
        pixels(data.train)[..., 0], grey[[0, 2, 11, 6, 8, 11, 3, 5, 7, 9]]
    )
    assert len(list(cache_home.rglob("pixels"))) == 1
    shutil.rmtree(cache_home)
    assert load_dataset(tmp_path, 8).fingerprint == data.fingerprint


def test_unreadable_files_are_named_together_and_the_decoding_is_kept(tmp_path, decoded):
    write_folders(tmp_path, IMAGES, LABELS, "ab")
    broken = ["a/0.png", "a/10.png", "b/5.png"]
    for name, length in zip(broken, (0, 20, -40), strict=True):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:length])
    for _ in range(2):
        with pytest.raises(UserError, match="(?s)" + ".*".join([*broken, "data.unreadable=skip"])):
            load_dataset(tmp_path, 8)
    data = load_dataset(tmp_path, 8, unreadable="skip")
    assert [file.name for file in data.unreadable] == broken
    assert [file.label for file in data.unreadable] == [0, 0, 1]
    np.testing.assert_array_equal(pixels(data.train), IMAGES[[2, 4, 6, 8, 1, 3, 7, 9, 11]])
    assert data.train.labels.tolist() == [0] * 4 + [1] * 5
    for name in broken:
        (tmp_path / name).unlink()
    assert load_dataset(tmp_path, 8).fingerprint == data.fingerprint
    assert len(decoded) == 12


def test_a_replacement_of_equal_size_and_date_is_noticed(tmp_path):
    path, other = write_npz(tmp_path / "a.npz", (IMAGES, LABELS)), tmp_path / "b.npz"
    old = load_dataset(path, 8)
    shutil.copystat(path, write_npz(other, (IMAGES[::-1].copy(), LABELS)))
    other.replace(path)
    new = load_dataset(path, 8)
    np.testing.assert_array_equal(pixels(new.train), IMAGES[::-1])
    np.testing.assert_array_equal(pixels(old.train), IMAGES)
    assert new.fingerprint != old.fingerprint


@pytest.mark.parametrize("name", ["pixels", "records", "splits.npz", "index.json"])
def test_a_damaged_cache_is_rebuilt(tmp_path, cache_home, name):
    path = write_npz(tmp_path / "a.npz", (IMAGES, LABELS))
    load_dataset(path, 8)
    cached = next(cache_home.rglob(name))
    cached.write_bytes(cached.read_bytes()[:-9])
    np.testing.assert_array_equal(pixels(load_dataset(path, 8).train), IMAGES)


def test_loads_at_the_same_time_decode_once():
    calls = []

    def read(writer):
        calls.append(writer)
        writer.add("train", IMAGES, LABELS)
        return "ab"

    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(cache.load, [cache.Source("set", (), read)] * 4, [8] * 4):
            np.testing.assert_array_equal(pixels(data.train), IMAGES)
    assert len(calls) == 1


def test_a_cache_without_room_or_access_says_so(tmp_path, cache_home, monkeypatch):
    path = write_npz(tmp_path / "a.npz", (IMAGES, LABELS))
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(UserError, match="no room"):
        load_dataset(path, 8)
    assert not list(cache_home.rglob("pixels"))
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(path))
    for source in (path, (IMAGES, LABELS)):
        with pytest.raises(UserError, match="CIFAR_JAX_CACHE"):
            load_dataset(source, 8)


def test_data_in_memory_loads_like_a_file_and_leaves_nothing(tmp_path, cache_home):
    names = np.array(["cat", "dog"])[LABELS]
    mixed = [write_image(tmp_path / "a.png", IMAGES[0]), Image.fromarray(IMAGES[1]), *IMAGES[2:8]]
    data = load_dataset(
        {"train": (mixed, names[:8].astype(object)), "test": (IMAGES[8:], names[8:])}, 4
    )
    assert not list(cache_home.iterdir())
    file = write_npz(tmp_path / "a.npz", (IMAGES[:8], names[:8]), test=(IMAGES[8:], names[8:]))
    assert (data.class_names, data.fingerprint) == (
        ("cat", "dog"),
        load_dataset(file, 4).fingerprint,
    )
    np.testing.assert_array_equal(pixels(data.train), pixels(load_dataset(file, 4).train))
    one_hot = load_dataset((IMAGES, np.eye(2)[LABELS]), 8)
    assert one_hot.train.labels.tolist() == LABELS.tolist()
    with pytest.raises(MissingData, match="arrays"):
        load_dataset(ARRAYS, 8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (IMAGES, r"\(images, labels\)"),
        ((IMAGES, LABELS[1:]), "12 images and 11 labels"),
        ((IMAGES, None), "one class"),
        ((IMAGES, LABELS / 3), "one class"),
        ((IMAGES, LABELS * 2 - 1), "0 and 1"),
        ((LABELS, IMAGES), "shape"),
        ({"tset": (IMAGES, LABELS)}, "Did you mean test"),
        ({"val": (IMAGES, LABELS), "valid": (IMAGES, LABELS)}, "twice"),
        ({}, "no labelled images"),
    ],
)
def test_mistakes_in_data_in_memory(data, message):
    with pytest.raises(UserError, match=message):
        load_dataset(data, 8)
