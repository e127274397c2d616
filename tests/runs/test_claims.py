"""Which command may use a folder, and that a refused one changes nothing."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import examples, write_image
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import assert_same_weights, snapshot, tiny_flags, train, untimed

import cifar_jax
from cifar_jax.errors import UserError
from cifar_jax.runs import claims
from cifar_jax.runs.folder import RunFolder

FOLDS = {"data.folds": 2, "train.epochs": 1}


def test_changed_settings_are_refused_until_overwrite(copied):
    (copied / "notes.txt").write_text("mine")
    before = RunFolder(copied).history()
    with pytest.raises(UserError, match=r"(?s)seed \(was 0, now 1\).*--overwrite"):
        train(copied, {"seed": 1})
    with pytest.raises(UserError, match="nowhere"):
        train(copied, {"data.source": "nowhere"}, overwrite=True)
    assert train(copied).history == before
    assert untimed(train(copied, {"seed": 1}, overwrite=True).history) != untimed(before)
    assert (copied / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "checkpoints/1/weights", "figures/mine.png"])
def test_overwrite_spares_a_folder_that_is_not_a_run(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="another --workdir"):
        train(tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "{}"


def test_a_live_folder_can_be_read_but_not_trained_in(copied):
    with claims.locked(RunFolder(copied)):
        with pytest.raises(UserError, match="Another process"):
            train(copied, overwrite=True)
        assert len(cifar_jax.load(copied).history) == 3


def test_a_newer_format_is_refused(copied):
    record = json.loads((copied / "config.json").read_text())
    (copied / "config.json").write_text(json.dumps({**record, "format_version": 99}))
    with pytest.raises(UserError, match="newer"):
        cifar_jax.load(copied)


@pytest.fixture(scope="module")
def array_job(tmp_path_factory):
    """Two folds, trained one by one and not yet joined."""
    folder = tmp_path_factory.mktemp("array") / "cv"
    for fold in range(2):
        train(folder / f"fold-{fold}", {**FOLDS, "data.fold": fold})
    return folder


def test_a_refused_join_does_not_stand_in_the_way_of_the_right_one(array_job, tmp_path):
    folder = shutil.copytree(array_job, tmp_path / "cv")
    with pytest.raises(UserError, match="fold-0 holds a run that differs in seed"):
        train(folder, {**FOLDS, "seed": 1})
    assert list(train(folder, FOLDS).summary["members"]) == ["fold-0", "fold-1"]


MISTAKES = [
    {"data.source": "nowhere"},
    {"init_from": "nowhere"},
    {"loss.name": "own_models:Plain"},
    {"loss.class_weights": "1,2"},
    {"optimizer.frozen": "nothing"},
    {"schedule.milestones": 0.5},
    {"model.name": "vgg19_bn"},
    {"devices": 99},
]
CHANGES = [{"seed": 5}, {"train.epochs": 0.5}, {"data.limit": 200}, {"data.image_size": 9}]


@settings(
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    data=st.data(), place=st.sampled_from(["cv", "cv/fold-1", "new/run"]), overwrite=st.booleans()
)
def test_a_refused_command_leaves_every_file_as_it_was(array_job, cli, data, place, overwrite):
    refused = MISTAKES if overwrite or place == "new/run" else MISTAKES + CHANGES
    changes = {**FOLDS, **data.draw(st.sampled_from(refused))}
    changes |= {"data.fold": 1} if place == "cv/fold-1" else {}
    before = snapshot(array_job.parent)
    status, _, _ = cli(*tiny_flags(array_job.parent / place, changes), *["--overwrite"] * overwrite)
    assert status == 1
    assert snapshot(array_job.parent) == before


def test_a_member_in_training_is_found_before_anything_is_deleted(array_job):
    before = snapshot(array_job)
    with claims.locked(RunFolder(array_job / "fold-1")), pytest.raises(UserError, match="Another"):
        train(array_job, FOLDS, overwrite=True)
    assert snapshot(array_job) == before


def test_members_are_those_that_the_config_names(tiny_run, copied, tmp_path):
    parent = {"init_from": str(copied), "optimizer.learning_rate": 1e-12, "train.max_steps": 1}
    stray = shutil.copytree(copied, tmp_path / "run/seed-7")
    run = train(tmp_path / "run", {**parent, "seeds": 2})
    assert [folder.path.name for folder in run.member_folders] == ["seed-0", "seed-1"]
    assert_same_weights(run.nets[1].variables["params"], tiny_run.variables["params"], 1e-6)
    assert len(train(tmp_path / "run", parent, overwrite=True).members) == 1
    assert cifar_jax.load(stray).history == tiny_run.history
    assert not (tmp_path / "run/seed-1/config.json").exists()


def test_a_parent_is_known_by_its_weights(copied, tmp_path):
    other = train(tmp_path / "b/copy", {"seed": 1}).folders[0].path
    train(tmp_path / "child", {"init_from": copied, "train.max_steps": 8})
    with pytest.raises(UserError, match="the weights of init_from"):
        train(tmp_path / "child", {"init_from": other})
    moved = shutil.move(copied, tmp_path / "renamed")
    assert len(train(tmp_path / "child", {"init_from": moved}).history) == 3


def test_one_reading_of_the_data_serves_all_members(tmp_path):
    images, labels = examples(41, classes=2, size=8)
    for number in range(40):
        write_image(tmp_path / f"photos/{labels[number]}/{number}.png", images[number])

    def add_a_photo(epoch):
        write_image(tmp_path / "photos/0/late.png", images[40])

    changes = {**FOLDS, "data.source": tmp_path / "photos"}
    run = train(tmp_path / "run", changes, callbacks=[add_a_photo])
    assert run.summary["out_of_fold_count"] == 40
    assert (
        np.ptp([int(f.record()["fingerprints"]["data.source"], 16) for f in run.member_folders])
        == 0
    )


@pytest.mark.parametrize(
    ("holder", "name", "remedy"), [(claims, "_flock", "-o flock"), (Path, "replace", "gcsfuse")]
)
def test_an_unfit_file_system_is_found_before_training(tmp_path, monkeypatch, holder, name, remedy):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(holder, name, refuse)
    with pytest.raises(UserError, match=remedy):
        train(tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_group_has_no_summary_while_a_member_has_gone_further(tmp_path):
    train(tmp_path, FOLDS)
    (tmp_path / "report.html").write_text("after one epoch")
    train(tmp_path / "fold-0", {**FOLDS, "data.fold": 0})
    assert RunFolder(tmp_path).summary()
    train(tmp_path / "fold-0", {**FOLDS, "data.fold": 0, "train.epochs": 2})
    assert not RunFolder(tmp_path).summary() and not (tmp_path / "report.html").exists()
    members = train(tmp_path, {**FOLDS, "train.epochs": 2}).summary["members"]
    assert [member["epochs"] for member in members.values()] == [2, 2]


def test_folds_that_have_not_begun_are_missed_aloud(tmp_path, cli):
    train(tmp_path, FOLDS)
    shutil.rmtree(tmp_path / "fold-1")
    assert "Only 1 of the 2 runs" in cli("evaluate", tmp_path)[2]


def test_a_class_folder_cannot_become_a_run(tmp_path):
    for number, (image, label) in enumerate(zip(*examples(12, classes=3, size=8), strict=True)):
        write_image(tmp_path / f"{label}/{number}.png", image)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="part of the data"):
        train(tmp_path / "1", {"data.source": tmp_path})
    assert snapshot(tmp_path) == before
