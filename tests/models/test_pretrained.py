"""Parity with timm: on tiny random weights, and with CIFAR_JAX_TEST_HUB=1 on the real ones."""

import importlib.util
import json
import os
import shutil
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cifar_jax.errors import UserError
from cifar_jax.models import create_model, load_pretrained, model_options
from cifar_jax.models.head import layer_order

if not importlib.util.find_spec("timm"):
    pytest.skip("timm is not installed", allow_module_level=True)

import torch

from benchmarks.backbones import create_twin, import_timm

RESNET = {"layers": [1, 2, 1, 1], "channels": [8, 16, 16, 24]}
VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 56}
CONVNEXT = {"depths": [1, 2, 1, 1], "dims": [8, 8, 16, 16]}
DINOV2 = "vit_small_patch14_dinov2"
TINY = {
    "resnet18": RESNET,
    "resnet50": RESNET,
    "resnext50d_32x4d": RESNET | {"cardinality": 2, "base_width": 16, "stem_width": 8},
    DINOV2: VIT | {"num_classes": 0},
    "vit_small_patch14_reg4_dinov2": VIT,
    "vit_base_patch32_clip_quickgelu_224": VIT | {"img_size": 64},
    "deit3_small_patch16_224": VIT | {"img_size": 32},
    "convnext_tiny": CONVNEXT,
    "convnextv2_atto": CONVNEXT,
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Gives the folder of a tiny network, saved by timm, in which every array matters."""
    root = tmp_path_factory.mktemp("timm")

    def make(architecture):
        if not (root / architecture).exists():
            timm, arguments = import_timm(), {"num_classes": 5} | TINY[architecture]
            torch.manual_seed(0)
            net = timm.create_model(architecture, **arguments)
            for name, array in net.state_dict().items():
                if name.endswith(("running_var", "gamma", "weight")) and array.ndim == 1:
                    array.uniform_(0.5, 1.5)
                elif array.is_floating_point():
                    array.normal_(std=array[0].numel() ** -0.5 if array.ndim > 1 else 0.3)
            timm.models._hub.save_for_hf(
                net, root / architecture, model_args=arguments, safe_serialization=True
            )
        return root / architecture

    return make


def outputs(net, images):
    return jax.jit(partial(net.model.apply, train=False))(net.variables, images)


def difference_from_timm(name, side):
    images = np.random.default_rng(0).normal(size=(2, side, side, 3)).astype(np.float32)
    with torch.no_grad():
        theirs = create_twin(str(name), size=side).eval()(torch.tensor(images).permute(0, 3, 1, 2))
    ours = outputs(load_pretrained(name), images)
    assert ours.shape == theirs.shape
    assert abs(ours[0] - ours[1]).max() > 0.01
    return abs(ours - theirs.numpy()).max()


@pytest.mark.parametrize(
    ("architecture", "side"),
    [
        *((architecture, 56 if "vit" in architecture else 35) for architecture in TINY),
        *((DINOV2, side) for side in (28, 75)),  # 75 is no multiple of the patch
    ],
)
def test_tiny_networks_match_timm(repository, architecture, side):
    assert difference_from_timm(repository(architecture), side) < 1e-4


@pytest.mark.skipif(os.environ.get("CIFAR_JAX_TEST_HUB") != "1", reason="downloads weights")
@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("timm/resnet18.a1_in1k", 224),
        ("timm/resnet50.a1_in1k", 224),
        ("timm/convnext_tiny.fb_in22k", 224),
        *((f"timm/{DINOV2}.lvd142m", side) for side in (518, 126, 128)),
    ],
)
def test_real_networks_match_timm(name, side):
    difference = difference_from_timm(name, side)
    print(f"{name} at {side}: {difference:.1e}")
    assert difference < 1e-3


@pytest.fixture
def folder(repository, tmp_path):
    return shutil.copytree(repository("resnet18"), tmp_path / "weights")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_input_comes_with_the_weights(folder):
    facts = {"mean": [0.25, 0.5, 0.75], "std": [1, 2, 4], "input_size": [3, 48, 48]}
    edit_config(folder, pretrained_cfg=facts)
    net = load_pretrained(folder)
    assert (list(net.mean), list(net.std), net.image_size) == (facts["mean"], facts["std"], 48)


def test_a_new_head_starts_at_zero_and_none_gives_the_features(folder):
    own, new, headless = (load_pretrained(folder, num_classes=n) for n in (None, 3, 0))
    head = new.variables["params"]["head"]
    assert head["kernel"].shape == (24, 3)
    assert not np.any(head["kernel"])
    images = np.ones((1, 8, 8, 3), np.float32)
    head = own.variables["params"]["head"]
    logits = outputs(headless, images) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(logits, outputs(own, images), atol=1e-5)


@pytest.mark.parametrize("architecture", ["resnext50d_32x4d", DINOV2, "convnextv2_atto"])
def test_the_model_is_rebuilt_from_json_without_its_files(repository, architecture):
    name, options = str(repository(architecture)), {"num_classes": 3, "drop_path": 0.1}
    net = load_pretrained(name, **options)
    kept = json.loads(json.dumps(net.architecture))
    assert create_model("gone/now", architecture=kept, **options) == net.model
    assert create_model(name, **options) == net.model


def test_a_kept_architecture_cannot_name_code():
    for kept in ({"name": "this:Model"}, {"name": "resnet18", "block": "this:Block"}):
        with pytest.raises(UserError, match="not one of this version's"):
            create_model("a/b", num_classes=2, architecture=kept)


def test_only_options_that_leave_the_weights_meaningful_are_taken(repository):
    name = str(repository(DINOV2))
    assert model_options(name) == {"pool": "both", "drop_path": 0.0}
    with pytest.raises(UserError, match=r"no option model\.heads"):
        load_pretrained(name, heads=4)


def test_a_vit_gives_its_token_the_mean_of_its_patches_or_both(repository):
    images = np.random.default_rng(0).normal(size=(2, 28, 28, 3)).astype(np.float32)
    nets = [load_pretrained(repository(DINOV2), pool=pool) for pool in ("token", "mean", "both")]
    token, mean, both = (outputs(net, images) for net in nets)
    np.testing.assert_allclose(both, np.concatenate([token, mean], axis=1), atol=1e-5)
    with torch.no_grad():
        twin = create_twin(str(repository(DINOV2)), size=28).eval()
        tokens = twin.forward_features(torch.tensor(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(mean, tokens[:, 1:].mean(1), atol=1e-4)


def test_layers_are_listed_from_input_to_head(repository):
    model = load_pretrained(repository(DINOV2), num_classes=2).model
    order = layer_order(model, jax.ShapeDtypeStruct((1, 28, 28, 3), np.float32))
    assert order == ["embedding", "block0", "block1", "norm", "head"]


def test_weights_in_bfloat16_load_as_float32(folder):
    arrays = load_file(folder / "model.safetensors")
    halved = {name: array.astype(jax.numpy.bfloat16) for name, array in arrays.items()}
    save_file(halved, folder / "model.safetensors")
    bias = load_pretrained(folder).variables["params"]["head"]["bias"]
    assert bias.dtype == np.float32
    np.testing.assert_allclose(bias, arrays["fc.bias"], rtol=2**-8)


def test_every_mismatch_is_listed(folder):
    arrays = load_file(folder / "model.safetensors")
    del arrays["layer3.0.bn1.running_var"]
    arrays["layer1.0.se.fc1.bias"] = arrays["layer2.1.bn2.weight"] = np.zeros(3, np.float32)
    save_file(arrays, folder / "model.safetensors")
    with pytest.raises(UserError) as error:
        load_pretrained(folder)
    assert str(error.value).split("\n  ")[1:] == [
        "batch_stats/block2_0/norm1/var is missing",
        "params/block0_0/se/fc1/bias has no place in the model",
        "params/block1_1/norm2/scale has shape (3,), not (16,)",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "efficientnet_b0"}, "efficientnet_b0, which is not supported"),
        # The weights of these three fit, but timm would compute something else with them.
        ({"architecture": "resnetaa50"}, "not supported"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu', which is not supported"),
        ({"global_pool": "max"}, "global_pool='max', which is not supported"),
        ({"architecture": "convnext_tiny"}, "not those of a convnext_tiny"),
        ({"pretrained_cfg": {"mean": [0.5]}}, "three colours"),
    ],
)
def test_other_networks_are_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        load_pretrained(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", b'{"model_type": "dinov2"}', "not in timm's format"),
        ("config.json", b"{", "config.json is damaged"),
        ("model.safetensors", b"version https://git-lfs", "model.safetensors is damaged"),
        ("model.safetensors", None, "has no model.safetensors"),
    ],
)
def test_bad_files_are_named(folder, file, content, message):
    (folder / file).unlink()
    if content:
        (folder / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_pretrained(folder)
