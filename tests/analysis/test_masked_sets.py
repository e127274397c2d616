import errno
import shutil

import numpy as np
import pytest
from tiny import tiny_config

from cifar_jax.analysis import masked_sets, occlusion
from cifar_jax.config import resolve
from cifar_jax.data import load_dataset
from cifar_jax.errors import UserError
from cifar_jax.inference.evaluation import evaluate
from cifar_jax.inference.held_out import held_out
from cifar_jax.training.data import divide, read_data


def everything(split):
    return split.take(np.arange(len(split)))


def split_of(run, name):
    (images,) = held_out(run.member_folders, run.classes, split=name).splits.values()
    return images


def training_data(changes):
    config = resolve(tiny_config(changes))
    return divide(read_data(config), config)


@pytest.fixture(scope="module")
def sets(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    return folder, masked_sets.write_sets(tiny_run, folder, images="mistakes")


@pytest.fixture(scope="module")
def wrong(tiny_run):
    return split_of(tiny_run, "train").subset(~evaluate(tiny_run, split="train").outcomes.correct)


def test_sets_come_from_misclassified_training_images(tiny_run, sets, wrong):
    folder, counts = sets
    assert list(counts.values()) == [len(wrong), len(wrong), 2 * len(wrong)]
    assert sorted(path.name for path in folder.iterdir()) == list(counts)

    goal, notgoal, retrain = (load_dataset(str(folder / name), 8) for name in counts)
    pixels = everything(wrong)
    found = occlusion.detect(tiny_run.nets[0], pixels, wrong.labels[:, None])
    mask = occlusion.masks(found[:, 0], 8)
    expected = [occlusion.focus(pixels, mask), occlusion.focus(pixels, 1 - mask)]
    for dataset, images in zip((goal, notgoal), expected, strict=True):
        np.testing.assert_array_equal(everything(dataset.train), images)
        np.testing.assert_array_equal(dataset.train.labels, wrong.labels)
        assert (images != pixels).any()
    np.testing.assert_array_equal(everything(retrain.train), np.concatenate(expected))
    assert retrain.train.labels.tolist() == wrong.labels.tolist() + [-1] * len(wrong)

    focused = training_data({"data.source": folder / "goal.npz"})
    np.testing.assert_array_equal(everything(focused.val), everything(split_of(tiny_run, "val")))
    assert list(focused.class_names) == tiny_run.class_names
    extra = training_data({"data.extra": folder / "retrain.npz", "data.extra_slots": 4}).extra
    np.testing.assert_array_equal(extra.labels, retrain.train.labels)


def test_a_copy_of_a_picture_that_another_run_holds_out_is_not_trained_on(sets, wrong):
    mixed_in = {"data.extra": sets[0] / "retrain.npz", "data.extra_slots": 4}
    data = training_data({**mixed_in, "data.validation": 0.5, "data.limit": 0})
    held = np.isin(wrong.hashes, data.val.hashes)
    assert 0 < held.sum() < len(wrong)
    assert data.extra.origins.tolist() == 2 * wrong.hashes[~held].tolist()


def test_the_command_takes_a_limit(tiny_run, tmp_path, cli):
    folder = tiny_run.folders[0].path
    status, out, _ = cli("occlude", folder, "--images=all", "--limit=7", f"--output={tmp_path}")
    assert status == 0
    assert out.split() == ["goal.npz", "7", "notgoal.npz", "7", "retrain.npz", "14"]


def test_what_would_fail_or_destroy_is_refused(tiny_run, digits, tmp_path, cli):
    folder, easy = tiny_run.folders[0].path, tmp_path / "goal.npz"
    pixels = digits.test.take(np.arange(5))
    np.savez(easy, x=pixels, y=tiny_run.predict(pixels).argmax(-1), classes=tiny_run.class_names)
    before = easy.read_bytes()
    for output, message in [
        (tmp_path / "sets", "--images=all"),
        (easy, "no writable folder"),
        (tmp_path, "would replace"),
        (folder / "checkpoints", "part of the run"),
    ]:
        status, _, errors = cli("occlude", folder, f"--data={easy}", f"--output={output}")
        assert (status, message in errors) == (1, True), errors
    assert list(tmp_path.iterdir()) == [easy]
    assert easy.read_bytes() == before


def test_a_full_disk_gets_one_line_and_keeps_the_earlier_sets(tiny_run, tmp_path, monkeypatch):
    def write(limit):
        return masked_sets.write_sets(tiny_run, tmp_path, images="all", limit=limit)

    def save_one(path, savez=np.savez, **arrays):
        if not path.name.endswith("-goal.npz"):
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(path, **arrays)

    write(2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    full = shutil.disk_usage(tmp_path)._replace(free=100)
    for module, name, fault, message in [
        (shutil, "disk_usage", lambda path: full, "has no room for"),
        (np, "savez", save_one, "No space left"),
        (masked_sets.tempfile, "TemporaryFile", lambda dir: open("/dev/full", "w+b"), "No space"),  # noqa: PTH123, SIM115
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, fault)
            with pytest.raises(UserError, match=message):
                write(3)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert write(3)["goal.npz"] == 3
