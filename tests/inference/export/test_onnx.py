"""ONNX files as users meet them: written by `export`, and read by `predict` and `evaluate`."""

import dataclasses
import json
import re
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import onnx
import pytest
from PIL import Image
from tiny import ROOT, tiny_config

import cifar_jax
from cifar_jax.errors import UserError
from cifar_jax.inference.export import export
from cifar_jax.inference.export.onnx import primitives
from cifar_jax.inference.run import Run

WITHOUT_JAX = """
import sys
sys.modules.update(jax=None, flax=None, onnx=None)  # importing any of them now fails
from cifar_jax.cli.main import main
main(["predict", "{file}", "--images=0", "--format=probabilities", "--output=p.csv"])
main(["evaluate", "{file}", "--data=digits"])
"""


@pytest.fixture(scope="module")
def run(tiny_run):
    return cifar_jax.load(tiny_run.folders[0].path, views="plain")


@pytest.fixture(scope="module")
def file(run, tmp_path_factory):
    export(run, path := tmp_path_factory.mktemp("onnx") / "digits.onnx", format="onnx")
    return path


@pytest.fixture
def photos(digits, tmp_path):
    """Seven files, none of the run's size."""
    (tmp_path / "0").mkdir()
    for number, pixels in enumerate(digits.test.take(np.arange(7))):
        Image.fromarray(pixels).resize((20 + number, 31)).save(tmp_path / "0" / f"{number}.png")
    return sorted((tmp_path / "0").iterdir())


def test_the_file_keeps_its_contract(run, file, digits):
    model = onnx.load(file)
    onnx.checker.check_model(model, full_check=True)
    facts = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (facts["class_names"], facts["image_size"]) == (run.class_names, 8)
    assert facts["decoding"] == run.decodings[0].to_json()
    for count in (0, 1, 7):
        pixels = digits.test.take(np.arange(count))
        np.testing.assert_allclose(
            cifar_jax.load(file).predict(pixels), run.predict(pixels), atol=1e-5
        )


def test_views_work_on_a_file(tiny_run, file, digits):
    pixels = digits.test.take(np.arange(8))
    ours, theirs = (cifar_jax.load(p, views="mirror") for p in (file, tiny_run.folders[0].path))
    np.testing.assert_allclose(ours.predict(pixels), theirs.predict(pixels), atol=1e-5)


def test_predict_and_evaluate_need_no_jax(run, file, photos, tmp_path):
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})"]
    command[-1] += WITHOUT_JAX.format(file=file)
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)
    found = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1, usecols=range(1, 11))
    np.testing.assert_allclose(found, run.predict(photos), atol=1e-4)
    assert f"{cifar_jax.evaluate(run).scores['accuracy']:.2%}" in printed


def test_a_file_is_scored_on_no_picture_that_it_was_trained_on(run, file, digits):
    everything = digits.train.take(np.arange(len(digits.train))), digits.train.labels
    trained = cifar_jax.evaluate(run, split="train").scores["count"]
    scored = cifar_jax.evaluate(cifar_jax.load(file), data=everything).scores["count"]
    assert 0 < trained == len(digits.train) - scored


def test_int8_reports_what_it_costs(tiny_run, file, tmp_path, cli):
    small = tmp_path / "small.onnx"
    arguments = "export", tiny_run.folders[0].path, "--format=onnx", "--quantize=int8"
    status, out, _ = cli(*arguments, f"--output={small}")
    assert status == 0
    before, after = (cifar_jax.evaluate(cifar_jax.load(p), "digits").scores for p in (file, small))
    assert re.search(rf"test accuracy +{before['accuracy']:.2%} +{after['accuracy']:.2%}", out)
    assert re.search(r"size .* MB .* MB\none image .* ms .* ms", out)
    assert abs(before["accuracy"] - after["accuracy"]) < 0.03
    assert before["loss"] != after["loss"]


def test_a_file_of_folds_has_no_held_out_image_among_their_own(digits, tmp_path):
    data = digits.train.take(np.arange(128)), digits.train.labels[:128]
    config = tiny_config({"data.folds": 2, "train.epochs": 1, "data.limit": 0})
    folds = cifar_jax.train(config, tmp_path / "folds", data=data)
    report = export(folds, tmp_path / "folds.onnx", format="onnx", quantize="int8", data=data)
    assert "accuracy" not in report
    assert float(re.search(r"same class for ([\d.]+)% of 128 train images", report)[1]) > 80
    with pytest.raises(UserError, match="trained on every image"):
        cifar_jax.evaluate(cifar_jax.load(tmp_path / "folds.onnx"), data=data)


class Odd(nn.Module):
    dtype: str = "float32"

    def __call__(self, x, *, train):
        return jax.lax.lgamma(x.reshape(len(x), -1)[:, :10] + 5)


def test_a_failed_export_leaves_the_earlier_file(run, tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    odd = dataclasses.replace(run.nets[0], model=Odd(), variables={})
    with pytest.raises(UserError, match="operation lgamma"):
        export(Run.of(odd), path, format="onnx")
    monkeypatch.setitem(primitives.ELEMENTWISE, "max", primitives.ELEMENTWISE["min"])
    with pytest.raises(UserError, match="differ from the run's"):
        export(run, path, format="onnx")
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"earlier"]


def without_metadata(model):
    del model.metadata_props[:]


def with_fewer_classes(model):
    model.metadata_props[-1].value = '["a", "b"]'


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (slice(0), "cut short"),
        (slice(1000), "cut short"),
        (slice(-3), "cut short"),
        (slice(7, None), "not an ONNX model"),
        (without_metadata, "its metadata lacks 'class_names'"),
        (with_fewer_classes, "do not match its metadata"),
    ],
)
def test_a_truncated_or_foreign_file_is_refused(file, photos, tmp_path, cli, damage, message):
    path = tmp_path / "bad.onnx"
    if isinstance(damage, slice):
        path.write_bytes(file.read_bytes()[damage])
    else:
        damage(model := onnx.load(file))
        onnx.save(model, path)
    status, out, errors = cli("predict", path, f"--images={photos[0]}")
    assert status and not out
    assert str(path) in f"{status}{errors}" and message in f"{status}{errors}"


def test_a_missing_file_or_extra_is_named(file, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"Cannot read .*gone\.onnx"):
        cifar_jax.load(tmp_path / "gone.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"pip install 'cifar-jax\[onnx\]'"):
        cifar_jax.load(file)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=stablehlo", "--quantize=int8", "--output=x.stablehlo"], "is for ONNX"),
        (["--format=onnx", "--data=digits", "--output=x.onnx"], "--data is for"),
        (["--format=onnx", "--output=x.pdf"], ".onnx"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(cli, flags, message):
    status, _, errors = cli("export", "nowhere", *flags)
    assert status and message in f"{status}{errors}"
