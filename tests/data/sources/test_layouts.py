"""Sources made of image files: class folders, Kaggle and MiniPlaces."""

import shutil

import numpy as np
import pytest
from datasets import (
    CIFAR_10,
    contents,
    examples,
    pixels,
    tree,
    write_folders,
    write_image,
    write_kaggle,
    write_miniplaces,
)

from cifar_jax.data import list_images, load_dataset
from cifar_jax.errors import UserError

IMAGES, LABELS = examples(12, classes=3, size=8)
CATEGORIES = ["/s/ski_slope", "/b/bakery/shop", "/c/candy/shop"]


def test_class_folders_ignore_hidden_files_and_notice_changes(tmp_path):
    root = write_folders(tmp_path / "photos", IMAGES, LABELS)
    data = load_dataset(root, 8)
    order = np.argsort(LABELS, kind="stable")
    np.testing.assert_array_equal(pixels(data.train), IMAGES[order])
    np.testing.assert_array_equal(data.train.labels, LABELS[order])
    assert data.train.names()[:2] == ["airplane/0.png", "airplane/3.png"]

    tree(root, ".ipynb_checkpoints/a.png", "bird/.ipynb_checkpoints/a.png", "__MACOSX/bird/a.png")
    for name in (".DS_Store", "bird/._a.png", "bird/Thumbs.db", "README.txt"):
        (root / name).write_text("clutter")
    moved = root.rename(tmp_path / "moved")
    assert load_dataset(moved, 8).fingerprint == data.fingerprint
    assert load_dataset(tmp_path, 8).fingerprint == data.fingerprint

    write_image(moved / "airplane/0.png", IMAGES[1])
    np.testing.assert_array_equal(pixels(load_dataset(moved, 8).train)[0], IMAGES[1])
    (moved / "airplane/0.png").rename(moved / "bird/0.png")
    assert np.bincount(load_dataset(moved, 8).train.labels).tolist() == [3, 4, 5]
    (moved / "bird/0.png").write_text("not an image")
    with pytest.raises(UserError, match=r"bird/0\.png"):
        load_dataset(moved, 8)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "Train/a/1.png Train/b/x/1.jpg VALID/b/1.png test/a/1.png",
            {"train": ["a", "b"], "val": ["b"], "test": ["a"]},
        ),
        ("train/a/1.png validation/a/1.png test/1.png", {"train": ["a"], "val": ["a"]}),
        ("seg_train/seg_train/a/1.png test_set/a/1.png", {"train": ["a"], "test": ["a"]}),
        ("test/a/1.png test/b/1.png", {"test": ["a", "b"]}),
        ("bus/1.png train/1.png", {"train": ["bus", "train"]}),
        ("test_tube/1.png toy_train/1.png", {"train": ["test_tube", "toy_train"]}),
        ("cat/1.png dog/1.png test/1.png unlabeled/1.png", {"train": ["cat", "dog"]}),
        ("cat/1.png dog/1.png predict/1.png single_prediction/1.png", {"train": ["cat", "dog"]}),
        ("cat/1.png dog/1.png TestImages/1.png test1/1.png", {"train": ["cat", "dog"]}),
        ("train/images/a/1.png train/images/b/1.png test/images/1.png", {"train": ["a", "b"]}),
        ("meta/.a.png images/a/1.png images/b/1.png", {"train": ["a", "b"]}),
        ("a/2023/1.png a/2024/1.png b/2023/1.png b/2024/1.png", {"train": list("aabb")}),
        ("a/images/1.png b/images/1.png", {"train": ["a", "b"]}),
        ("mask/1.png no_mask/1.png", {"train": ["mask", "no_mask"]}),
        ("face/1.png face_mask/1.png", {"train": ["face", "face_mask"]}),
        ("a/1.png a/1_left.png b/2_mask.png", {"train": ["a", "a", "b"]}),
        ("10/1.png 9/1.png", {"train": ["9", "10"]}),
        ("train/cafe\u0301/1.png val/café/1.png", {"train": ["café"], "val": ["café"]}),
    ],
)
def test_folder_layouts(tmp_path, names, expected):
    assert contents(load_dataset(tree(tmp_path, *names.split()), 8)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("1.png 2.png", "no labels"),
        ("train/1.png test/1.png", "no labels"),
        ("train_images/1.png test_images/1.png", "no labels"),
        ("TrainSet/1.png ValSet/1.png", "no labels"),
        ("dogs_train/1.png dogs_test/1.png", "no labels"),
        ("images_001/1.png images_002/2.png", "no labels"),
        ("images/1.png masks/1.png", "no labels"),
        ("bus/1.png train/1.png test/1.png", "a split, or a class"),
        (
            "color/a/1.png color/b/1.png grey/a/1.png grey/b/1.png",
            "color, grey.*a, b.*/color, .*/grey",
        ),
        (
            "train/day/a/1.png train/day/b/1.png train/night/a/2.png train/night/b/2.png",
            "train/day",
        ),
        ("a/1.png b/1.png copy/a/1.png copy/b/1.png", "these paths: .*/copy"),
        ("images/a/1.png images/b/1.png docs/banner.png", "these paths: .*/images"),
        ("train/1.png test/cat/1.png", "no labels"),
        ("train/cat/1.png val/Cat/1.png", "unknown class 'Cat'.*Did you mean cat"),
        ("train/steam/1.png bus/red/1.png", "a split, or a class"),
        ("train/a/1.png val/a/1.png valid/a/1.png", "one split"),
        ("cat/train/1.png cat/test/1.png dog/train/1.png", "would be trained on"),
    ],
)
def test_folder_mistakes(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        load_dataset(tree(tmp_path, *names.split()), 8)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{}/7.png", "{}/7_mask.png"),
        ("{}/x (7).jpg", "{}/x (7)_mask_1.png"),
        ("{}/7.jpg", "{}/mask-7.png"),
        ("{}/7.png", "{}/7_lesion.png"),
        ("{}/7_image.png", "{}/7_seg.png"),
        ("{}/images/7.png", "{}/masks/7.png"),
        ("{}/7.png", "{}/masks/7.png"),
        ("{}/7.png", "{} GT/7.png"),
        ("photos/{}/7.jpg", "ground_truth/{}/7_mask.png"),
    ],
)
def test_masks_are_left_out_and_counted(tmp_path, photo, mask, caplog):
    for name, image in zip("ab", IMAGES, strict=False):
        write_image(tmp_path / photo.format(name), image)
        write_image(tmp_path / mask.format(name), (image[..., 0] > 100).astype(np.uint8) * 255)
    data = load_dataset(tmp_path, 8)
    assert contents(data) == {"train": ["a", "b"]}
    np.testing.assert_allclose(pixels(data.train).mean((1, 2)), IMAGES[:2].mean((1, 2)), atol=3)
    assert "Not using 2 masks" in caplog.text


def test_either_level_of_parallel_folders_can_be_chosen(tmp_path):
    tree(tmp_path, "color/a/1.png", "color/b/1.png", "grey/a/1.png", "grey/b/1.png")
    assert load_dataset(tmp_path / "grey", 8).class_names == ("a", "b")
    assert load_dataset(tmp_path, 8, label_column="folder").class_names == ("color", "grey")


def test_runs_and_reports_are_never_data(tmp_path):
    tree(tmp_path, "a/1.png", "b/1.png", "runs/x/figures/1.png", "page_figures/1.png")
    tree(tmp_path, "figures/1.png", "venv/lib/logo.png", "wandb/media/1.png")
    for name in ("runs/x/config.json", "config.json", "page.html", "venv/pyvenv.cfg"):
        (tmp_path / name).write_text('{"format_version": 1}')
    assert contents(load_dataset(tmp_path, 8)) == {"train": ["a", "b"]}
    assert list_images(tmp_path) == [tmp_path / "a/1.png", tmp_path / "b/1.png"]


def test_unused_files_are_reported(tmp_path, caplog):
    tree(tmp_path, "a/1.png", "b/1.png", "loose.png")
    (tmp_path / "a/2.cr2").touch()
    assert len(load_dataset(tmp_path, 8).train) == 2
    assert "2.cr2" in caplog.text and "no class folder" in caplog.text


@pytest.fixture
def kaggle(tmp_path):
    return write_kaggle(tmp_path, IMAGES, LABELS, test_images=IMAGES[:2])


def rewrite(path, change):
    path.write_bytes(change(path.read_text()).encode())


def rows_reversed(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *rows[::-1]])


@pytest.mark.parametrize(
    "change",
    [
        str,
        str.upper,
        lambda text: text.replace("id,label\n", ""),
        rows_reversed,
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t").replace("\n", "\r"),
        lambda text: text.replace(",", " ,  ").replace("\n", " \n "),
        lambda text: text.replace("\n", "\n\n,\n"),
        lambda text: "Labels by id, second try\nsep=,\n\n" + text,
        lambda text: '"' + text.replace(",", '", "').replace("\n", '"\n"')[:-1],
        lambda text: text.replace(",", ".png,").replace("id.png", "ID").replace("\n1", "\n001"),
        lambda text: "\n".join(",".join(["x", *row.split(",")[::-1]]) for row in text.split()),
    ],
)
def test_kaggle_labels_as_people_save_them(kaggle, change):
    rewrite(kaggle / "trainLabels.csv", change)
    data = load_dataset(kaggle, 8)
    np.testing.assert_array_equal(pixels(data.train), IMAGES)
    np.testing.assert_array_equal(data.train.labels, LABELS)
    assert data.train.names() == [f"{number}.png" for number in range(1, 13)]
    assert (data.class_names, data.test) == (tuple(CIFAR_10[:3]), None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12,bird", "12,bird\n13,bird", "line 14.*no image with the id 13"),
        ("12,bird", "12,bird\n03,bird", "duplicate id 03, on lines 4 and 14"),
        ("12,bird", "12,brid", "line 13: unknown class 'brid'. Did you mean bird"),
        ("12,bird", "12,", "line 13"),
        ("12,bird", "12,bird,cat", "line 13"),
        ("12,bird", "", r"no row for .*12\.png"),
    ],
)
def test_kaggle_mistakes(kaggle, old, new, message):
    rewrite(kaggle / "trainLabels.csv", lambda text: text.replace(old, new))
    with pytest.raises(UserError, match=message):
        load_dataset(kaggle, 8)


def test_truncated_kaggle_labels_are_refused(kaggle):
    whole = (kaggle / "trainLabels.csv").read_text().rstrip()
    for length in range(len(whole)):
        (kaggle / "trainLabels.csv").write_text(whole[:length])
        with pytest.raises(UserError, match="trainLabels"):
            load_dataset(kaggle, 8)


def test_kaggle_layout_with_other_classes(tmp_path):
    write_kaggle(tmp_path, IMAGES, LABELS, class_names=["cat", "dog", "Guinea pig"])
    assert load_dataset(tmp_path, 8).class_names == ("cat", "dog", "Guinea pig")


def test_packed_kaggle_says_how_to_unpack(kaggle):
    shutil.rmtree(kaggle / "train")
    (kaggle / "train.7z").touch()
    for source in (kaggle, kaggle / "train.7z"):
        with pytest.raises(UserError, match=r"7z x .*train\.7z"):
            load_dataset(source, 8)


def kit(folder, **options):
    val = IMAGES[:5], LABELS[:5]
    return write_miniplaces(folder, (IMAGES, LABELS), val, CATEGORIES, IMAGES[:2], **options)


@pytest.mark.parametrize("lists", ["data", ".", "development_kit/data"])
def test_miniplaces_keeps_category_ids(tmp_path, lists):
    kit(tmp_path, lists=lists)
    for source in (tmp_path, tmp_path / "images"):
        data = load_dataset(source, 8)
        assert data.class_names == ("ski_slope", "bakery/shop", "candy/shop")
        assert (data.val.labels.tolist(), data.test) == (LABELS[:5].tolist(), None)
        assert data.val.names()[0] == "val/00000001.jpg"
        numbers = [int(name[-12:-4]) - 1 for name in data.train.names()]
        np.testing.assert_array_equal(data.train.labels, LABELS[numbers])
        means = pixels(data.train).mean((1, 2))
        np.testing.assert_allclose(means, IMAGES[numbers].mean((1, 2)), atol=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace(" ", ";").replace("\n", "\r\n\r\n"),
        lambda text: "Scenes of 2015\npath label\n" + text.replace(" ", " \t"),
        lambda text: "\n".join(text.replace("/", "\\").splitlines()[::-1]),
    ],
)
def test_miniplaces_lists_as_people_save_them(tmp_path, change):
    clean = load_dataset(kit(tmp_path), 8)
    for path in tmp_path.glob("data/*.txt"):
        rewrite(path, change)
    assert load_dataset(tmp_path, 8).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("val", "val/9.jpg 0", r"val/9\.jpg.*missing"),
        ("val", "val/00000001.jpg 0", "line 6.*duplicate"),
        ("val", "val/9.jpg 3", "line 6: unknown class 3"),
        ("val", "val/9.j", "line 6"),
        ("train", "val/00000001.jpg 0", "in both"),
        ("categories", "/z/zoo 4", "where 3 was due"),
    ],
)
def test_miniplaces_mistakes(tmp_path, name, line, message):
    rewrite(kit(tmp_path) / f"data/{name}.txt", lambda text: text + line)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path, 8)


def test_real_miniplaces(real_data):
    data = load_dataset(real_data / "miniplaces", 32)
    assert np.bincount(data.train.labels).tolist() == [200] * 10
    assert (len(data.val), data.class_names[1]) == (1000, "bakery/shop")
