"""No held-out score counts a picture that was trained on. Runs here have records, not weights."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import pixels, write_image

from cifar_jax.config import assign, defaults
from cifar_jax.data import ARRAYS, Decoding, MissingData, cache, load_dataset, sources
from cifar_jax.errors import UserError
from cifar_jax.inference.held_out import held_out, labelled
from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.pictures import pictures_of
from cifar_jax.training.data import divide, read_data

CLASSES = ("a", "b")


def drawn(numbers):
    """Picture n is filled with the value n, and is of the class n % 2."""
    return np.broadcast_to(
        np.array(numbers, np.uint8)[:, None, None, None], (len(numbers), 4, 4, 3)
    )


def shown(split):
    """Which pictures a split holds, told without any hash."""
    return pixels(split)[:, 0, 0, 0].tolist() if split else []


def write(folder, numbers, suffix=".png"):
    for number, image in zip(numbers, drawn(numbers), strict=True):
        write_image(folder / CLASSES[number % 2] / f"{number}{suffix}", image.copy())
    return folder


def configured(source, **changes):
    config = defaults()
    settings = {"source": str(source), "image_size": 4, "validation": 0.25, **changes}
    config.init_from = str(settings.pop("parent", ""))
    for key, value in settings.items():
        assign(config, f"data.{key}", str(value) if isinstance(value, Path) else value)
    return config


def start(path, source, arrays=None, **changes):
    """Write what training records of its data, and return that data."""
    config = configured(source, **changes)
    data = divide(read_data(config, arrays), config)
    data.pictures.save(RunFolder(path))
    facts = {"decoding": data.decoding.to_json(), "fingerprints": data.fingerprints}
    (path / "config.json").write_text(
        json.dumps({**config.to_dict(), **facts, "format_version": 2})
    )
    return data


def scored(paths, data=None, split=None):
    folders = [RunFolder(path) for path in (paths if isinstance(paths, list) else [paths])]
    found = held_out(folders, CLASSES, data, split)
    return found.name, sorted(shown(found.splits[Decoding(4)]))


@pytest.fixture
def photos(tmp_path):
    return write(tmp_path / "photos", range(40))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("changes", [{}, {"folds": 4, "fold": 1}])
def test_copies_stay_on_one_side(photos, run, changes):
    write(write(photos, range(40), " (1).png"), range(40), ".bmp")
    data = start(run, photos, **changes)
    assert (len(data.train), len(data.val)) == (90, 30)
    assert not set(shown(data.train)) & set(shown(data.val))


def test_a_sources_own_splits_stay_whole_and_their_training_copies_go(tmp_path, run):
    for split, numbers in (("train", range(20)), ("val", range(16, 24)), ("test", range(4))):
        write(tmp_path / "set" / split, numbers)
    data = start(run, tmp_path / "set")
    assert [sorted(shown(split)) for split in (data.train, data.val, data.test)] == [
        list(range(4, 16)),
        list(range(16, 24)),
        list(range(4)),
    ]
    assert scored(run) == ("test", [0, 1, 2, 3])
    assert set(shown(start(run, tmp_path / "set", validation=0.0).train)) == set(range(4, 24))


def test_extra_data_loses_what_is_held_out(photos, run):
    data = start(run, photos, extra=photos, extra_slots=4)
    assert shown(data.extra) == shown(data.train)


def test_a_masked_copy_counts_as_its_original(photos, run, tmp_path):
    originals = load_dataset(photos, 4).train
    masked = {"x_train": pixels(originals) + 100, "y_train": np.full(40, -1)}
    np.savez(tmp_path / "m.npz", **masked, origins_train=originals.origins, class_names=CLASSES)
    data = start(run, photos, extra=tmp_path / "m.npz", extra_slots=4)
    assert shown(data.extra) == [number + 100 for number in shown(data.train)]


def test_a_child_holds_out_only_what_no_ancestor_trained_on(photos, tmp_path):
    parent = start(tmp_path / "1", photos)
    assert shown(start(tmp_path / "2", photos, parent=tmp_path / "1").val) == shown(parent.val)
    start(tmp_path / "2", write(tmp_path / "others", range(100, 120)), parent=tmp_path / "1")
    shutil.rmtree(tmp_path / "1")
    child = start(tmp_path / "3", write(photos, range(40, 56)), parent=tmp_path / "2")
    assert (len(child.train), len(child.val)) == (42, 14)
    assert not set(shown(child.val)) & set(shown(parent.train))

    shutil.rmtree(tmp_path / "2")
    config, folder = configured(photos, parent=tmp_path / "2"), RunFolder(tmp_path / "3")
    assert shown(divide(read_data(config, resumed=folder), config, folder).val) == shown(child.val)


def test_a_parent_that_saw_everything_leaves_no_score(photos, run, tmp_path):
    start(tmp_path / "parent", photos, validation=0.0)
    data = start(run, photos, parent=tmp_path / "parent", folds=2, fold=0)
    assert (len(data.train), data.val) == (40, None)
    assert scored(run)[0] == "train"
    with pytest.raises(UserError, match="trained on every image"):
        scored(run, split="val")


def test_a_hold_out_survives_added_removed_renamed_and_moved_files(photos, run):
    val = sorted(shown(start(run, photos).val))
    (photos / CLASSES[val[0] % 2] / f"{val[0]}.png").unlink()
    renamed = photos / CLASSES[val[1] % 2] / f"{val[1]}.png"
    renamed.rename(renamed.with_name("renamed.png"))
    (write(photos, [40, 41]) / "a" / "broken.png").touch()
    assert scored(run) == scored(run, split="val") == ("val", val[1:])
    (photos / "a" / "broken.png").unlink()
    moved = photos.rename(photos.with_name("moved"))
    assert scored(run, moved, "val") == ("val", val[1:])
    assert scored(run, moved) == ("unseen", [*val[1:], 40, 41])
    with pytest.raises(MissingData, match="--data"):
        scored(run)


def test_other_data_is_scored_without_its_trained_on_pictures(photos, run, tmp_path):
    trained = shown(start(run, photos).train)[:6]
    other = write(tmp_path / "other", range(50, 54))
    assert scored(run, other) == scored(run, other, "train") == ("unseen", [50, 51, 52, 53])
    assert scored(run, write(other, trained)) == ("unseen", [50, 51, 52, 53])
    numbers = [*trained, 60]
    assert scored(run, {"test": (drawn(numbers), np.array(numbers) % 2)}) == ("test", [60])
    with pytest.raises(UserError, match="trained on every image"):
        scored(run, write(tmp_path / "old", trained))

    def trained_on(hashes):
        return np.isin(hashes, pictures_of(RunFolder(run)).trained)

    bare = labelled([Decoding(4)], CLASSES, other, trained_on=trained_on)
    assert (bare.name, sorted(shown(bare.splits[Decoding(4)]))) == ("unseen", [50, 51, 52, 53])


def test_each_fold_scores_its_own_hold_out_in_the_sources_order(photos, tmp_path):
    paths = [tmp_path / f"fold-{k}" for k in range(3)]
    vals = [shown(start(path, photos, folds=3, fold=k).val) for k, path in enumerate(paths)]
    found = held_out(list(map(RunFolder, paths)), CLASSES)
    split = found.splits[Decoding(4)]
    assert (found.name, split.names()) == ("val", load_dataset(photos, 4).train.names())
    assert [shown(split.subset(mask)) for mask in found.scorers] == vals
    start(tmp_path / "half", photos, validation=0.5)
    with pytest.raises(UserError, match="one by one"):
        scored([paths[0], tmp_path / "half"])


def test_a_run_on_arrays_needs_them_again_and_knows_its_hold_out(run):
    arrays = drawn(range(20)), np.array(CLASSES * 10)
    data = start(run, ARRAYS, arrays)
    with pytest.raises(MissingData, match="arrays"):
        scored(run)
    assert scored(run, arrays) == ("val", shown(data.val))


def test_one_reading_serves_every_fold(photos):
    reading = read_data(configured(photos))
    write(photos, [40])
    write_image(photos / "a" / "0.png", drawn([200])[0].copy())
    load_dataset(photos, 4)
    vals = [shown(divide(reading, configured(photos, folds=2, fold=k)).val) for k in range(2)]
    assert sorted(vals[0] + vals[1]) == list(range(40))


def test_a_run_of_format_1_keeps_its_division_and_is_scored_honestly(photos, run):
    """The numbers are those that the code of format 1 gave for this folder."""
    config = configured(write(photos, range(0, 40, 3), ".bmp"))
    record = {
        **config.to_dict(),
        "format_version": 1,
        "fingerprints": {"data.source": "06a7b7125f4781cf"},
    }
    run.mkdir()
    (run / "config.json").write_text(json.dumps(record))
    folder, rule = RunFolder(run), Decoding.format_1(4)
    data = divide(read_data(config, resumed=folder), config, folder)
    assert (data.decoding, data.fingerprints) == (rule, record["fingerprints"])
    held = [6, 6, 14, 16, 24, 26, 38, 9, 17, 19, 23, 31, 35, 37]
    assert sorted(shown(data.train) + held) == sorted([*range(40), *range(0, 40, 3)])
    honest = [number for number in held if number not in shown(data.train)]
    assert 0 < len(honest) < len(held)
    assert shown(data.val) == shown(held_out([folder], CLASSES).splits[rule]) == honest

    moved = photos.rename(photos.with_name("moved"))
    assert shown(held_out([folder], CLASSES, moved).splits[rule]) == honest
    write(moved.rename(photos), [40])
    with pytest.raises(UserError, match="trained on every image"):
        held_out([folder], CLASSES, split="val")


def random_source(random, name, splits):
    """Pictures drawn with repeats from 90; in half the sets, most belong to groups of three."""
    numbers = {split: random.integers(0, 90, count) for split, count in splits.items()}
    grouped = random.random() < 0.5
    groups = {s: [f"g{n // 3}" if grouped and n < 60 else "" for n in numbers[s]] for s in splits}

    def read(writer):
        for split in splits:
            writer.add(split, drawn(numbers[split]), numbers[split] % 2, groups=groups[split])
        return CLASSES

    return cache.Source(name, (), read), grouped


@pytest.mark.parametrize("seed", range(40))
def test_no_held_out_picture_was_trained_on(tmp_path, monkeypatch, seed):
    random, made = np.random.default_rng(seed), {}
    monkeypatch.setattr(sources, "find", lambda name, **_: made[name])
    names = (f"{tmp_path}/set{number}" for number in itertools.count())

    def new_source():
        splits = {"train": 50} | {split: 8 for split in ("val", "test") if random.random() < 0.4}
        name = next(names)
        made[name], grouped = random_source(random, name, splits)
        return name, grouped

    inherited, parent, checked = set(), "", 0
    for generation in range(3):
        if not generation or random.random() < 0.7:
            source, grouped = new_source()
        folds = int(random.choice([0, 0, 3]))
        changes = {"validation": float(random.choice([0, 0.2, 0.5])), "folds": folds}
        changes["limit"] = int(random.choice([0, 12]))
        if random.random() < 0.4:
            changes |= {"extra": random.choice([source, new_source()[0]]).item(), "extra_slots": 2}
        paths = [tmp_path / f"{generation}-{k}" for k in range(folds or 1)]
        trained = []
        for k, path in enumerate(paths):
            data = start(path, source, parent=parent, **changes, fold=k if folds else None)
            trained.append(inherited | {*shown(data.train), *shown(data.extra)})
            held = {*shown(data.val), *shown(data.test)}
            assert not held & trained[-1]
            if grouped:
                assert not {n // 3 for n in held if n < 60} & {n // 3 for n in shown(data.train)}
            if data.val:
                assert scored(path, split="val")[1] == sorted(shown(data.val))
        for other, split in itertools.product([None, *made], [None, "val", "test", "unseen"]):
            try:
                found = held_out(list(map(RunFolder, paths)), CLASSES, other, split)
            except UserError:
                continue
            for mask, its_trained in zip(found.scorers, trained, strict=True):
                images = set(shown(found.splits[Decoding(4)].subset(mask)))
                assert found.name == "train" or not images & its_trained
                checked += len(images)
        parent, inherited = paths[-1], trained[-1]
    assert checked


def test_a_group_column_keeps_each_patient_on_one_side(photos, run):
    rows = [f"{CLASSES[n % 2]}/{n}.png,{CLASSES[n % 2]},p{n // 4}\n" for n in range(40)]
    (photos / "labels.csv").write_text("".join(["file,finding,patient\n", *rows]))
    table = photos / "labels.csv"
    data = start(run, table, label_column="finding", group_column="patient", validation=0.3)
    val, train = ({n // 4 for n in shown(split)} for split in (data.val, data.train))
    assert (len(val), len(train), len(data.val)) == (3, 7, 12)
    assert scored(run) == ("val", sorted(shown(data.val)))
    assert scored(run, write(photos.with_name("plain"), [50, 51])) == ("unseen", [50, 51])
