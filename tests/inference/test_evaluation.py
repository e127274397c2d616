import csv
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from datasets import pixels, write_npz
from predictions import NumPyBackend, edited
from tiny import ROOT

import cifar_jax
from cifar_jax.data import Split
from cifar_jax.errors import UserError
from cifar_jax.inference import backend, evaluation


@pytest.fixture
def folder(tiny_run):
    return tiny_run.folders[0].path


@pytest.fixture
def images(digits):
    return pixels(digits.test)[:103]


def test_evaluate_matches_the_summary_and_lists_each_image(tiny_run, folder, cli, tmp_path):
    status, out, _ = cli("evaluate", folder, "--json", f"--output={tmp_path / 'out.csv'}")
    scores, rows = (
        json.loads(out),
        list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines())),
    )
    assert (status, scores["count"]) == (0, len(rows))
    assert scores["accuracy"] == tiny_run.summary["test_accuracy"]
    assert scores["accuracy"] == np.mean([row["predicted"] == row["true"] for row in rows])
    validation = json.loads(cli("evaluate", folder, "--json", "--split=val")[1])
    for name in ("accuracy", "accuracy_interval", "mean_class_recall", "count"):
        assert validation[name] == tiny_run.summary[f"val_{name}"]
    assert list(rows[0]) == ["image", "predicted", "true", *tiny_run.class_names]
    matrix = [[float(row[name]) for name in tiny_run.class_names] for row in rows]
    np.testing.assert_allclose(matrix, cifar_jax.evaluate(tiny_run).probabilities, atol=1e-5)


def test_numbered_labels_match_named_classes_by_position(digits, folder, images, tmp_path):
    run = cifar_jax.load(edited(folder, tmp_path / "run", class_names=list("jihgfedcba")))
    labels = digits.test.labels[:103]
    np.save(tmp_path / "fog.npy", images)
    np.save(tmp_path / "labels.npy", labels)
    result = cifar_jax.evaluate(run, tmp_path / "fog.npy")
    np.testing.assert_array_equal(result.labels, labels)


def test_other_data_is_matched_by_class_name(tiny_run, digits, images, tmp_path):
    labels = digits.test.labels[:103]
    write_npz(tmp_path / "a.npz", (images, 9 - labels), class_names=list("9876543210"))
    accuracy = cifar_jax.evaluate(tiny_run, str(tmp_path / "a.npz")).scores["accuracy"]
    assert accuracy == (tiny_run.predict(images).argmax(-1) == labels).mean()
    write_npz(tmp_path / "b.npz", (images, labels), class_names=[*"012345678", "cat"])
    with pytest.raises(UserError, match="does not know: cat"):
        cifar_jax.evaluate(tiny_run, str(tmp_path / "b.npz"))


def test_arrays_are_scored_less_the_pictures_that_were_trained_on(tiny_run, digits, images):
    labels = digits.test.labels[:103]
    trained = cifar_jax.evaluate(tiny_run, split="train")
    mixed = np.concatenate([trained.take(np.arange(9)), images]), [*trained.labels[:9], *labels]
    result = cifar_jax.evaluate(tiny_run, data=mixed)
    assert (result.split, result.labels.tolist()) == ("unseen", labels.tolist())
    np.testing.assert_allclose(result.probabilities, tiny_run.predict(images), atol=1e-6)


def test_an_ensemble_is_scored_on_what_no_member_trained_on(tiny_run, folder, digits, tmp_path):
    other = edited(folder, tmp_path / "other")
    record = dict(np.load(other / "pictures.npz"))
    np.savez(other / "pictures.npz", **{**record, "inherited": np.sort(digits.test.origins[:50])})
    result = cifar_jax.evaluate(cifar_jax.load([folder, other], devices=2))
    assert result.names == digits.test.names()[50:]


def test_copies_do_not_narrow_an_interval(images):
    run = cifar_jax.Run.of(NumPyBackend(lambda x: x[:, 4, 3:5, 0] / 100))
    once, thrice = (
        evaluation.evaluate_split(run, "val", Split.from_arrays(images[rows], rows % 2))
        for rows in (np.arange(6), np.arange(18) % 6)
    )
    for name, interval in once.intervals.items():
        assert thrice.intervals[name] == pytest.approx(interval)


def test_memory_does_not_grow_with_images_times_classes(monkeypatch):
    for module in (backend, evaluation):
        monkeypatch.setattr(module, "CHUNK_OUTPUTS", 2**16)
    count, classes = 3000, 1000
    images = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    model = NumPyBackend(
        lambda x: -abs(x[:, 0, 0, :1] - np.arange(classes, dtype=np.float32)),
        tuple(map(str, range(classes))),
    )
    split = Split.from_arrays(images, images[:, 0, 0, 0])
    tracemalloc.start()
    result = evaluation.evaluate_split(cifar_jax.Run.of(model), "test", split)
    scores, peak = result.scores, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores["accuracy"] == 1
    assert peak < count * classes * 4 / 3
    np.testing.assert_array_equal(result.probabilities.argmax(-1), split.labels)


def test_nothing_above_the_backend_imports_jax():
    modules = ("inference.evaluation", "cli.commands.predict", "cli.submission", "cli.main")
    script = "".join(f"import cifar_jax.{name}; " for name in modules)
    script += "import sys; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"False"
