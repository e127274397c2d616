"""The formats' common program, StableHLO and safetensors. ONNX has tests of its own."""

import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util
from own_models import Plain

import cifar_jax
from cifar_jax.data import Decoding
from cifar_jax.errors import UserError
from cifar_jax.inference.backend import plain
from cifar_jax.inference.export import export
from cifar_jax.inference.onnx_file import OnnxFile
from cifar_jax.inference.predict import model_inputs
from cifar_jax.inference.run import Run
from cifar_jax.models import create_model
from cifar_jax.transforms.preprocess import Preprocess, fit_preprocess

WITH_JAX_ALONE = """
import json, sys
sys.modules.update(flax=None, cifar_jax=None)  # importing either now fails
import jax, numpy as np
model = jax.export.deserialize(bytearray(open("model.stablehlo", "rb").read()))
pixels = np.load("pixels.npy")
answers = [model.call(pixels[:1]), jax.jit(model.call)(pixels[1:])]
print(json.dumps({**json.loads(model.fun_name), "answers": np.concatenate(answers).tolist()}))
"""
PROGRAMS = pytest.mark.parametrize("format", ["stablehlo", "onnx"])


@pytest.fixture(scope="module")
def net(tiny_run):
    return dataclasses.replace(tiny_run.nets[0], temperature=0.7)


def exported(run, folder, format):
    """The file, as a function of pixels."""
    export(run, path := folder / f"model.{format}", format=format)
    if format == "onnx":
        return OnnxFile(path).run
    return jax.export.deserialize(bytearray(path.read_bytes())).call


def ensemble(*nets, combine="mean"):
    members = tuple(Run.of(net).members[0] for net in nets)
    return Run((), members, nets[0].class_names, combine)


def test_stablehlo_predicts_with_jax_alone_and_in_float32(net, digits, tmp_path):
    names = ('say "x"', "<b>x</b>", "猫", "a\\b", *"456789")
    pixels = digits.test.take(np.arange(6))
    np.save(tmp_path / "pixels.npy", pixels)
    rounding = dataclasses.replace(net, model=net.model.clone(dtype="bfloat16"), class_names=names)
    exported(Run.of(rounding), tmp_path, "stablehlo")
    command = [sys.executable, "-c", WITH_JAX_ALONE]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=300))
    assert (result["class_names"], result["image_size"]) == (list(names), 8)
    np.testing.assert_allclose(result["answers"], plain(net, pixels), atol=1e-5)


@PROGRAMS
def test_the_crop_and_all_preprocessing_are_inside(net, tmp_path, format):
    options = {"yuv": True, "contrast": True, "scale": "feature", "zca": True}
    pixels = np.random.default_rng(0).integers(256, size=(400, 11, 11, 3), dtype=np.uint8)
    pixels[0] = 77  # Equalisation has a case of its own for a blank picture.
    fitted = fit_preprocess(lambda: [model_inputs(pixels, None, None, 8)], **options)
    net = dataclasses.replace(net, decoding=Decoding(11), preprocess=fitted)
    expected = plain(net, pixels[:8])
    assert np.ptp(expected, axis=0).max() > 0.01
    found = exported(Run.of(net), tmp_path, format)(pixels[:8])
    np.testing.assert_allclose(found, expected, atol=2e-5)


@PROGRAMS
@pytest.mark.parametrize("combine", ["mean", "median"])
def test_an_ensemble_is_one_file(net, digits, tmp_path, format, combine):
    names = net.class_names
    others = [
        dataclasses.replace(net, temperature=2.0),
        dataclasses.replace(net, class_names=(*names[3:], *names[:3])),
    ]
    run, pixels = ensemble(net, *others, combine=combine), digits.test.take(np.arange(8))
    assert abs(run.predict(pixels) - plain(net, pixels)).max() > 0.01
    np.testing.assert_allclose(
        exported(run, tmp_path, format)(pixels), run.predict(pixels), atol=1e-5
    )


def test_folds_with_their_own_ranges_of_values_share_a_file(net, digits, tmp_path):
    ranges = [(0.0, 2000.0), (-100.0, 1700.0)]
    run = ensemble(*(dataclasses.replace(net, decoding=Decoding(8, "pad", r)) for r in ranges))
    export(run, tmp_path / "folds.onnx", format="onnx")
    file = cifar_jax.load(tmp_path / "folds.onnx")
    assert file.decodings == [Decoding(8, "pad", (-100.0, 2000.0))]
    scans = digits.test.take(np.arange(8))[..., 0] * np.float32(7)
    np.testing.assert_allclose(file.predict(scans), run.predict(scans), atol=0.01)


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("small_cnn_residual", 32, {}),
        ("periscope_cslim", 117, {}),
        ("resnet18", 32, {"width": 0.125}),
        ("sprint", 32, {}),
        ("convnext", 32, {"depths": (1, 1), "widths": (8, 8)}),
        ("vit", 30, {"depth": 2, "token_size": 12, "hidden": 8}),
    ],
)
def test_stablehlo_is_portable_code(net, tmp_path, name, size, options):
    model = create_model(name, num_classes=10, **options)
    images = np.zeros((1, size, size, 3), np.float32)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    changes = {"decoding": Decoding(size), "input_size": size, "preprocess": Preprocess(0.0, 1.0)}
    run = Run.of(dataclasses.replace(net, model=model, variables=variables, **changes))
    program = exported(run, tmp_path, "stablehlo").__self__
    assert program.platforms == ("cpu", "cuda", "tpu")
    assert [str(value) for value in (*program.in_avals, *program.out_avals)] == [
        f"uint8[batch,{size},{size},3]",
        "float32[batch,10]",
    ]
    lines = program.mlir_module().splitlines()
    products = [line for line in lines if ".convolution" in line or ".dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_safetensors_is_enough_to_rebuild_the_net(tiny_run, digits, tmp_path, cli):
    path = tmp_path / "new" / "model.safetensors"
    folder = tiny_run.folders[0].path
    assert cli("export", folder, "--format=safetensors", f"--output={path}")[0] == 0
    with safetensors.safe_open(path, "numpy") as file:
        facts = {k: json.loads(v) for k, v in file.metadata().items() if k != "format"}
    tree = traverse_util.unflatten_dict(safetensors.numpy.load_file(path), sep="/")
    assert facts["class_names"] == tiny_run.class_names
    preprocess = Preprocess.restore(tree.pop("preprocess"), **facts["preprocess"])
    model = create_model(**facts["model"], num_classes=10)
    pixels = digits.test.take(np.arange(6))
    logits = jax.jit(lambda x: model.apply(tree, preprocess(x / 255), train=False))(pixels)
    expected = cifar_jax.load(folder, views="plain").predict(pixels)
    np.testing.assert_allclose(jax.nn.softmax(logits / facts["temperature"]), expected, atol=1e-5)


def test_a_model_that_calls_len_suits_onnx_but_not_stablehlo(net, digits, tmp_path):
    model, pixels = Plain(10), digits.test.take(np.arange(8))
    variables = jax.jit(lambda: model.init(jax.random.key(0), pixels / 255, train=False))()
    run = Run.of(dataclasses.replace(net, model=model, variables=variables))
    found = exported(run, tmp_path, "onnx")(pixels)
    np.testing.assert_allclose(found, run.predict(pixels), atol=1e-5)
    with pytest.raises(UserError, match=r"x.shape\[0\] in place of len"):
        exported(run, tmp_path, "stablehlo")


def test_what_cannot_be_exported_is_refused(tiny_run, net, tmp_path):
    twice = cifar_jax.load([tiny_run.folders[0].path] * 2)
    with pytest.raises(UserError, match="Name one run"):
        export(twice, tmp_path / "x", format="safetensors")
    larger = dataclasses.replace(net, decoding=Decoding(12))
    with pytest.raises(UserError, match=r"image_size=8.*image_size=12.*one by one"):
        export(ensemble(net, larger), tmp_path / "x", format="onnx")
    with pytest.raises(UserError, match="onnx, stablehlo, safetensors"):
        export(tiny_run, tmp_path / "x", format="tflite")
    with pytest.raises(UserError, match="is a folder"):
        export(tiny_run, tmp_path, format="safetensors")
    assert not list(tmp_path.iterdir())
