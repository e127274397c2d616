"""`photos` and its variants, on a tiny backbone of random weights."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from datasets import examples, write_image
from tiny import assert_same_weights

import cifar_jax
from cifar_jax.config.overrides import override
from cifar_jax.errors import UserError
from cifar_jax.inference.net import Net
from cifar_jax.models import load_pretrained
from cifar_jax.training import head

MEAN = [0.4, 0.5, 0.6]


def write_backbone(folder, seed=0):
    """A ResNet of one block a stage, as timm would save it."""
    rng, arrays = np.random.default_rng(seed), {}

    def layer(conv, norm, inputs, side):
        arrays[f"{conv}.weight"] = rng.normal(0, 1 / side / inputs**0.5, (16, inputs, side, side))
        arrays.update(
            {f"{norm}.{name}": rng.uniform(0.5, 1.5, 16) for name in ("weight", "running_var")}
        )
        arrays.update(
            {f"{norm}.{name}": rng.normal(0, 0.1, 16) for name in ("bias", "running_mean")}
        )

    layer("conv1", "bn1", 3, 7)
    for block in (f"layer{stage}.0" for stage in range(1, 5)):
        layer(f"{block}.conv1", f"{block}.bn1", 16, 3)
        layer(f"{block}.conv2", f"{block}.bn2", 16, 3)
        if block != "layer1.0":
            layer(f"{block}.downsample.0", f"{block}.downsample.1", 16, 1)
    folder.mkdir(exist_ok=True)
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    inputs = {"mean": MEAN, "std": [0.2] * 3, "input_size": [3, 32, 32]}
    facts = {"architecture": "resnet18", "num_classes": 0, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(facts))
    return folder


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Trains a variant of the recipe on class folders in the current folder."""
    monkeypatch.chdir(tmp_path)
    write_backbone(tmp_path / "backbone")
    images, labels = examples(120, classes=3, size=16, seed=len(tmp_path.name))
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        write_image(tmp_path / f"photos/{label}/{number}.png", image)

    def train(recipe="photos", workdir="run", **changes):
        config = cifar_jax.get_config(recipe)
        texts = {"model.name": "backbone", "data.image_size": "16", "devices": "1"}
        texts |= {"precision": "float32", "log.report": "false"}
        override(config, texts | {key.replace("__", "."): str(v) for key, v in changes.items()})
        return cifar_jax.train(config, workdir)

    return train


def backbone_of(run):
    params = {name: own for name, own in run.variables["params"].items() if name != "head"}
    return {**run.variables, "params": params}


def test_photos_fits_only_the_head_and_the_run_needs_no_backbone_folder(photos):
    run = photos(log__report=True)
    assert [(epoch["epoch"], epoch["step"]) for epoch in run.history] == [(0, 0)]
    assert run.summary["val_accuracy"] > 0.85
    assert_same_weights(backbone_of(run), load_pretrained("backbone").variables)
    np.testing.assert_allclose(run.nets[0].preprocess.mean, MEAN)

    shutil.rmtree("backbone")
    scores = cifar_jax.evaluate(cifar_jax.load("run"), split="val").scores  # through the whole net
    assert scores["calibration_error"] == pytest.approx(
        run.summary["val_calibration_error"], abs=1e-4
    )
    assert cifar_jax.train(run.config, "run").history == run.history


def test_folds_seeds_and_more_photos_compute_only_new_features(photos, tmp_path, monkeypatch):
    photos()
    computed, features = [], Net.features

    def counted(net, pixels, *arguments, **options):
        computed.append(len(pixels))
        return features(net, pixels, *arguments, **options)

    monkeypatch.setattr(Net, "features", counted)
    monkeypatch.setattr(Net, "probabilities", None)
    assert photos(workdir="folds", data__folds=3).summary["out_of_fold_accuracy"] > 0.85
    photos(workdir="seed", seed=1)
    assert not computed
    for number, image in enumerate(examples(5, classes=1, size=16, seed=99)[0]):
        write_image(tmp_path / f"photos/0/new{number}.png", image)
    photos(workdir="more")
    assert sum(computed) == 5


def test_finetuning_starts_from_the_fitted_head_and_moves_early_layers_least(photos):
    frozen = photos()
    changes = {"optimizer__layer_decay": 0.3, "optimizer__weight_decay": 0.0}
    run = photos("photos:finetune", "tuned", train__epochs=1, **changes)
    assert run.history[0]["val_loss"] == pytest.approx(frozen.history[0]["val_loss"])
    assert [epoch["epoch"] for epoch in run.history] == [0, 1]
    before, after = frozen.variables, cifar_jax.load("tuned", checkpoint="latest").variables
    assert_same_weights(before["batch_stats"], after["batch_stats"])
    early, late = (
        abs(
            after["params"][block]["conv1"]["kernel"] - before["params"][block]["conv1"]["kernel"]
        ).max()
        for block in ("block0_0", "block3_0")
    )
    assert 0 < early < late / 10


def test_epochs_added_to_photos_go_on_with_the_head_alone(photos):
    frozen = backbone_of(photos())
    assert len(photos(train__epochs=1).history) == 2
    assert_same_weights(backbone_of(cifar_jax.load("run", checkpoint="latest")), frozen)


def test_a_child_of_other_classes_keeps_the_backbone_without_its_folder(photos, tmp_path):
    parent = photos()
    shutil.rmtree("photos/2")
    child = photos(workdir="child", init_from="run")
    assert child.class_names == ["0", "1"]
    assert_same_weights(backbone_of(child), backbone_of(parent))
    other = write_backbone(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match=r"backbone, not a .*other"):
        photos(workdir="third", init_from="run", model__name=other)


def test_other_weights_under_the_same_name_and_unused_scaling_are_refused(photos, tmp_path):
    photos()
    write_backbone(tmp_path / "backbone", seed=1)
    with pytest.raises(UserError, match=r"the weights of model\.name"):
        photos()
    with pytest.raises(UserError, match="their own scaling"):
        photos(workdir="other", preprocess__scale="unit")


@pytest.mark.parametrize(("count", "chosen"), [(2000, 1.0), (3, 100.0)])
def test_validation_picks_the_penalty_where_it_clearly_prefers_one(count, chosen):
    rng = np.random.default_rng(1)
    features = rng.normal(size=(count, 2)).astype("f4")
    labels = (features[:, 0] + rng.normal(size=count) > 0).astype(int)
    right, skewed = np.float32([[-1, 1], [0, 0]]), np.float32([[-1, 1], [0.5, -0.5]])
    fits = [(100.0, head.Head(skewed, np.zeros(2))), (1.0, head.Head(right, np.zeros(2)))]
    assert head._choose(iter(fits), features, labels)[0] == chosen
