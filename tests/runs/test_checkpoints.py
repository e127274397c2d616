import asyncio
import threading

import numpy as np
import pytest
from tiny import assert_same_weights, tiny_flags, train, weights

from cifar_jax.runs import checkpoints
from cifar_jax.runs.checkpoints import Checkpoint, Checkpoints, Progress


def test_a_failed_last_save_fails_the_run_and_spares_the_one_before(tmp_path, monkeypatch, cli):
    save = checkpoints.ocp.Checkpointer.save

    def fail_last(checkpointer, path, tree):
        save(checkpointer, path, tree)
        if path.parent.name.endswith("-24"):
            raise ValueError("No space left on device")

    monkeypatch.setattr(checkpoints.ocp.Checkpointer, "save", fail_last)
    status, _, err = cli(*tiny_flags(tmp_path))
    assert (status, "No space left" in err) == (1, True)
    assert not (tmp_path / "summary.json").exists()
    assert_same_weights(weights(tmp_path), weights(tmp_path, 2))


def test_writes_that_orbax_abandons_are_not_logged(tiny_run, caplog):
    loop = asyncio.new_event_loop()
    for folder in ("weights.orbax-checkpoint-tmp", "unrelated"):
        loop.create_future().set_exception(ValueError(f"Error writing {folder}"))
    loop.close()
    (record,) = caplog.records
    assert "unrelated" in record.getMessage()


@pytest.mark.parametrize("damage", ["flip", "cut", "progress"])
def test_a_damaged_latest_checkpoint_falls_back(tiny_run, copied, damage, cli):
    files = [path for path in (copied / "checkpoints/24/weights").rglob("d/*") if path.is_file()]
    for path in [copied / "checkpoints/24/progress.json"] if damage == "progress" else files:
        data = np.fromfile(path, np.uint8)
        data[len(data) // 2] ^= 1
        (data if damage == "flip" else data[: len(data) // 2]).tofile(path)
    status, _, err = cli("evaluate", copied, "--checkpoint=latest")
    assert (status, "is damaged; falling back" in err) == (0, True)
    train(copied)
    assert_same_weights(weights(copied), weights(tiny_run.folders[0].path))


def test_saving_never_waits_for_a_slow_disk_and_still_keeps_the_best(tmp_path, monkeypatch):
    disk, written, write = threading.Event(), [], Checkpoints._write_folder

    def slowly(self, progress, trees):
        assert disk.wait(60)
        written.append(progress["step"])
        write(self, progress, trees)

    monkeypatch.setattr(Checkpoints, "_write_folder", slowly)
    saver, progress = Checkpoints(tmp_path, "loss"), Progress()
    for progress.step in range(1, 41):
        scores = {"val_accuracy": 0.5, "val_loss": abs(progress.step - 19)}
        progress.history.append({"epoch": progress.step, "step": progress.step, **scores})
        saver.save(Checkpoint(progress, {"step": np.array([progress.step])}, {"0": np.zeros(1)}))
    assert not written
    disk.set()
    saver.wait()
    assert len(written) < 10
    assert (saver.weights("best")["step"], saver.weights("latest")["step"]) == (19, 40)
