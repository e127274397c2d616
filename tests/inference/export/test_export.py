import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors
from flax import traverse_util
from tiny import tiny_config

import cifar_jax
from cifar_jax.errors import UserError
from cifar_jax.inference.classifier import build_model, view_inputs
from cifar_jax.inference.export import export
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


def with_net(run, **changes):
    return dataclasses.replace(run, members=(dataclasses.replace(run.members[0], **changes),))


def exported(run, folder):
    export(run, folder / "model.stablehlo", format="stablehlo")
    return jax.export.deserialize(bytearray((folder / "model.stablehlo").read_bytes()))


def test_stablehlo_predicts_with_jax_alone(tiny_run, digits, tmp_path):
    names = ('say "x"', "<b>x</b>", "猫", "a\\b", *"456789")
    pixels = digits.test.take(np.arange(6))
    np.save(tmp_path / "pixels.npy", pixels)
    rounding = cifar_jax.load(tiny_run.folders[0].path, precision="bfloat16", views="mirror")
    exported(with_net(rounding, class_names=names), tmp_path)
    command = [sys.executable, "-c", WITH_JAX_ALONE]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=300))
    assert (result["class_names"], result["image_size"]) == (list(names), 8)
    np.testing.assert_allclose(result["answers"], tiny_run.predict(pixels), atol=1e-5)


def test_the_crop_and_all_preprocessing_are_inside(tiny_run, tmp_path):
    options = {"yuv": True, "contrast": True, "scale": "feature", "zca": True}
    pixels = np.random.default_rng(0).integers(256, size=(400, 11, 11, 3), dtype=np.uint8)
    crops = view_inputs(pixels, np.array([1, 1, 8, 0]), None, 8)
    config = tiny_config({"data.image_size": 11, "augment.crop": 8})
    run = with_net(tiny_run, config=config, fitted=fit_preprocess(lambda: [crops], **options))
    expected = run.predict(pixels[:8])
    assert np.ptp(expected, axis=0).max() > 0.01
    np.testing.assert_allclose(exported(run, tmp_path).call(pixels[:8]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("vgg", 32, {"width": 0.06}),
        ("small_cnn_residual", 32, {}),
        ("very_deep", 24, {"width": 0.125}),
        ("nin", 24, {}),
        ("vgg_bn_drop", 32, {"width": 0.125}),
        ("periscope_cslim", 117, {}),
        ("periscope_gooey", 117, {}),
        ("resnet18", 32, {"width": 0.125}),
        ("wrn_28_10", 32, {"depth": 10}),
        ("sprint", 32, {}),
    ],
)
def test_every_family_exports_as_portable_code(tiny_run, tmp_path, name, size, options):
    config = tiny_config({"data.image_size": size})
    config.model = {"name": name, **options}
    model = build_model(config, 10, "float32")
    images = np.zeros((1, size, size, 3), np.float32)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    fitted = Preprocess(np.float32(0), np.float32(1))
    program = exported(
        with_net(tiny_run, config=config, variables=variables, fitted=fitted), tmp_path
    )
    assert program.platforms == ("cpu", "cuda", "tpu")
    assert [str(value) for value in (*program.in_avals, *program.out_avals)] == [
        f"uint8[batch,{size},{size},3]",
        "float32[batch,10]",
    ]
    products = [
        line for line in program.mlir_module().splitlines() if "stablehlo.convolution" in line
    ]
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
    predict = jax.jit(lambda x: jax.nn.softmax(model.apply(tree, preprocess(x / 255), train=False)))
    np.testing.assert_allclose(predict(pixels), tiny_run.predict(pixels), atol=1e-5)


def test_what_cannot_be_exported_is_refused(tiny_run, tmp_path):
    with pytest.raises(UserError, match="Name one run"):
        export(cifar_jax.load([tiny_run.folders[0].path] * 2), tmp_path / "x", format="stablehlo")
    with pytest.raises(UserError, match="stablehlo, safetensors"):
        export(tiny_run, tmp_path / "x", format="onnx")
    with pytest.raises(UserError, match="is a folder"):
        export(tiny_run, tmp_path, format="safetensors")
    assert not list(tmp_path.iterdir())
