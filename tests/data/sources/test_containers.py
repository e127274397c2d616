"""Archives of any layout, and parquet files that hold their images."""

import io
import json
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from datasets import contents, examples, pixels, tree, write_folders, write_kaggle
from PIL import Image
from pyarrow import parquet

from cifar_jax.data import load_dataset
from cifar_jax.errors import UserError

IMAGES, LABELS = examples(6, classes=3, size=8)


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(home))
    return home


def encoded(image):
    Image.fromarray(image).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def write_parquet(path, rows, names=None, **columns):
    """`names` has the class names of each label column, which the Hub keeps in the schema."""
    images = [{"bytes": encoded(image), "path": None} for image in IMAGES[rows]]
    features = {key: {"names": its, "_type": "ClassLabel"} for key, its in (names or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"img": images, **columns}, metadata=metadata), path)


def write_hub(folder, images=None, labels=None):
    names = {"label": ["z", "y", "x"]}
    for shard, rows in enumerate(([0, 1, 2], [3, 4])):
        write_parquet(
            folder / f"data/train-0000{shard}-of-00002.parquet", rows, names, label=LABELS[rows]
        )
    write_parquet(folder / "data/validation-00000-of-00001.parquet", [5], names, label=[2])
    write_parquet(folder / "data/test-00000-of-00001.parquet", [0], names, label=[-1])
    (folder / "README.md").write_text("A set")
    return folder


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("write", [write_folders, write_kaggle, write_hub])
def test_an_archive_loads_as_its_folder_does(tmp_path, cache_home, write, kind):
    folder = write(tmp_path / "outer/set", IMAGES, LABELS)
    plain = load_dataset(folder, 8)
    for root in (folder, folder.parent):
        packed = load_dataset(shutil.make_archive(tmp_path / "a", kind, root), 8)
        assert (packed.fingerprint, packed.train.names()) == (
            plain.fingerprint,
            plain.train.names(),
        )
    assert not [path for path in cache_home.rglob("*") if path.suffix in (".png", ".parquet")]


def test_a_choice_inside_a_zip_is_a_path_that_works(tmp_path):
    tree(tmp_path / "set", "color/a/1.png", "color/b/1.png", "grey/a/1.png", "grey/b/1.png")
    packed = shutil.make_archive(tmp_path / "plants", "zip", tmp_path / "set")
    with pytest.raises(UserError, match=f"{packed}/color, {packed}/grey"):
        load_dataset(packed, 8)
    assert contents(load_dataset(f"{packed}/grey", 8)) == {"train": ["a", "b"]}
    with pytest.raises(UserError, match=f"{packed}/gray does not exist"):
        load_dataset(f"{packed}/gray", 8)


def test_odd_names_in_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("../a/1.png", "b\\1.png", "cafXX/1.png", "__MACOSX/a/._1.png"):
            archive.writestr(name, encoded(IMAGES[0]))
    as_on_macos = (tmp_path / "a.zip").read_bytes().replace(b"cafXX", "café".encode())
    (tmp_path / "a.zip").write_bytes(as_on_macos)
    assert load_dataset(tmp_path / "a.zip", 8).class_names == ("a", "b", "café")


def test_images_packed_beside_their_table_say_so(tmp_path):
    write_kaggle(tmp_path, IMAGES, LABELS)
    shutil.make_archive(tmp_path / "train", "zip", tmp_path / "train")
    shutil.rmtree(tmp_path / "train")
    with pytest.raises(UserError, match=r"train\.zip is still packed"):
        load_dataset(tmp_path, 8)


def test_a_zip_that_holds_zips(tmp_path):
    folder = write_kaggle(tmp_path / "set", IMAGES, LABELS, IMAGES[:2])
    for name in ("train", "test", "trainLabels.csv"):
        shutil.make_archive(tmp_path / "parts" / name, "zip", folder, name)
    packed = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "parts")
    assert load_dataset(packed, 8).fingerprint == load_dataset(folder, 8).fingerprint


def test_parquet_from_the_hub(tmp_path):
    data = load_dataset(write_hub(tmp_path), 8)
    assert data.class_names == ("z", "y", "x")
    assert contents(data) == {"train": list("zyxzy"), "val": ["x"]}
    np.testing.assert_array_equal(pixels(data.train), IMAGES[:5])
    one = load_dataset(tmp_path / "data/validation-00000-of-00001.parquet", 8)
    assert contents(one) == {"val": ["x"]}


def test_parquet_with_several_label_columns(tmp_path):
    names = {"fine": list("abc"), "coarse": list("AB")}
    columns = {"fine": [0, 1, 2], "coarse": [0, 0, 1], "site": ["p", "q", "p"]}
    write_parquet(tmp_path / "all.parquet", [0, 1, 2], names, **columns)
    with pytest.raises(UserError, match=r"'fine', 'coarse'.*label_column"):
        load_dataset(tmp_path, 8)
    assert contents(load_dataset(tmp_path, 8, label_column="site")) == {"train": list("pqp")}
    data = load_dataset(tmp_path, 8, label_column="coarse", group_column="site")
    assert contents(data) == {"train": list("AAB")}
    assert data.train.groups[0] == data.train.groups[2] != data.train.groups[1]


def test_parquet_of_several_configurations_or_cut_short(tmp_path):
    for name in ("cropped", "full"):
        write_parquet(tmp_path / name / "train/0000.parquet", [0, 1], label=[0, 1])
    with pytest.raises(UserError, match=r"several sets: .*cropped.*full"):
        load_dataset(tmp_path, 8)
    assert contents(load_dataset(tmp_path / "full", 8)) == {"train": ["0", "1"]}
    file = tmp_path / "full/train/0000.parquet"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read .*0000\.parquet"):
        load_dataset(tmp_path / "full", 8)


def test_parquet_without_images_is_a_label_table(tmp_path):
    tree(tmp_path, "1.png", "2.png")
    table = pa.table({"file_name": ["2.png", "1.png"], "label": ["a", "b"]})
    parquet.write_table(table, tmp_path / "metadata.parquet")
    assert contents(load_dataset(tmp_path, 8)) == {"train": ["b", "a"]}
