import dataclasses

import numpy as np
import pytest
from datasets import pixels, write_image
from PIL import Image
from predictions import NumPyBackend, edited
from scipy.special import softmax
from tiny import tiny_config

import cifar_jax
from cifar_jax.config import overrides
from cifar_jax.data import Decoding
from cifar_jax.errors import UserError
from cifar_jax.inference import net
from cifar_jax.inference.ensemble import Member, Views
from cifar_jax.inference.evaluation import evaluate_split
from cifar_jax.parallel import Devices


@pytest.fixture
def folder(tiny_run):
    return tiny_run.folders[0].path


@pytest.fixture
def images(digits):
    return pixels(digits.test)[:103]


def renamed(folder, copy, names):
    return edited(folder, copy, class_names=names)


def test_predict_is_the_model_on_the_preprocessed_images(tiny_run, images):
    logits = np.array(
        tiny_run.model.apply(tiny_run.variables, tiny_run.preprocess(images), train=False)
    )
    expected = softmax(logits / tiny_run.temperature, axis=-1)
    np.testing.assert_allclose(tiny_run.predict(images), expected, atol=1e-5)
    head = tiny_run.variables["params"]["head"]
    np.testing.assert_allclose(
        tiny_run.features(images) @ head["kernel"] + head["bias"], logits, atol=1e-4
    )
    assert tiny_run.predict(images[:0]).shape == (0, 10)


@pytest.mark.parametrize(("devices", "rows"), [(1, 8), (3, 16), (8, 1024)])
def test_every_image_counts_once_on_any_devices(tiny_run, digits, monkeypatch, devices, rows):
    split = digits.test.subset(np.arange(103))
    expected = np.stack([tiny_run.predict(image[None])[0] for image in pixels(split)])
    monkeypatch.setattr(net, "CPU_BATCH_PIXELS", rows * 64)
    member = dataclasses.replace(tiny_run.nets[0], devices=Devices.select(devices))
    result = evaluate_split(cifar_jax.Run.of(member), "test", split)
    assert result.scores["count"] == 103
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-5)
    assert member.score(split)["accuracy"] == (expected.argmax(-1) == split.labels).mean()


def test_views_and_runs_combine_by_mean_or_one_median(tiny_run, folder, images, tmp_path):
    plain, mirrored = tiny_run.predict(images), tiny_run.predict(images[:, :, ::-1])
    both = cifar_jax.load(folder, views="mirror").predict(images)
    np.testing.assert_allclose(both, (plain + mirrored) / 2, atol=1e-6)

    backwards = renamed(folder, tmp_path / "backwards", tiny_run.class_names[::-1])
    median = np.median([plain, mirrored, plain[:, ::-1], mirrored[:, ::-1]], axis=0)
    ensemble = cifar_jax.load([folder, backwards], views="mirror", combine="median")
    np.testing.assert_allclose(
        ensemble.predict(images), median / median.sum(-1, keepdims=True), atol=1e-5
    )


def test_confident_images_skip_the_other_views(tiny_run, folder, images):
    run = cifar_jax.load(folder, views="shifts")
    plain, full = tiny_run.predict(images), run.predict(images)
    confident = float(np.quantile(plain.max(-1), 0.41))
    sure = plain.max(-1, keepdims=True) >= confident
    run = cifar_jax.Run.of(run.nets[0], Views("shifts", confident=confident))
    np.testing.assert_allclose(run.predict(images), np.where(sure, plain, full), atol=1e-5)


def test_an_ensemble_needs_the_same_classes(folder, tmp_path):
    other = renamed(folder, tmp_path / "other", [*"012345678", "cat"])
    with pytest.raises(UserError, match=r"different classes.*cat"):
        cifar_jax.load([folder, other])


def test_runs_with_different_classes_can_still_be_compared(folder, tmp_path, cli):
    other = renamed(folder, tmp_path / "other", [*"012345678", "cat"])
    assert cli("report", folder, other, f"--output={tmp_path / 'both.html'}")[0] == 0
    assert "other" in (tmp_path / "both.html").read_text()


def test_paths_pillow_images_and_arrays_of_any_sizes_mix(tiny_run, images, tmp_path):
    large, wide = images[1].repeat(3, 0).repeat(3, 1), images[2].repeat(2, 1)[..., 0]
    files = [write_image(tmp_path / f"{n}.png", x) for n, x in enumerate([images[0], large, wide])]
    mixed = [str(files[0]), Image.fromarray(large), wide]
    np.testing.assert_array_equal(tiny_run.predict(mixed), tiny_run.predict(files))
    np.testing.assert_array_equal(tiny_run.features(mixed), tiny_run.features(files))
    np.testing.assert_allclose(tiny_run.predict(files[0]), tiny_run.predict(images)[:1], atol=1e-5)
    assert tiny_run.features([]).shape == (0, tiny_run.features(mixed).shape[1])


def test_each_member_decodes_by_its_own_rule():
    def top_row(x):
        return np.stack([x[:, 0].mean((1, 2)), np.full(len(x), 100)], -1) / 100

    tall = np.zeros((24, 8, 3), np.uint8)
    tall[:8] = 200
    whole = NumPyBackend(top_row, decoding=Decoding(4, "stretch"), input_size=4)
    centre = NumPyBackend(top_row, decoding=Decoding(8, "crop"))
    both = cifar_jax.Run((), (Member(whole, Views()), Member(centre, Views())), ("a", "b"))
    assert cifar_jax.Run.of(whole).predict([tall])[0, 0] == pytest.approx(0.73, abs=0.02)
    np.testing.assert_allclose(both.predict([tall]), [[0.5, 0.5]], atol=0.01)


@pytest.mark.parametrize(("side", "rows"), [(32, 128), (224, 8), (512, 2), (1024, 1)])
def test_large_images_go_in_small_batches(tiny_run, side, rows):
    member = dataclasses.replace(tiny_run.nets[0], input_size=side)
    assert member._device_batch(10_000) == rows


def test_a_run_loads_without_the_loss_optimizer_or_augmentation(tiny_run, folder, images, tmp_path):
    parts = {"loss": "name", "optimizer": "name", "augment": "custom"}
    gone = {group: {key: "not_installed:part"} for group, key in parts.items()}
    run = cifar_jax.load(edited(folder, tmp_path / "run", **gone), devices=2)
    np.testing.assert_allclose(run.predict(images), tiny_run.predict(images), atol=1e-6)


def test_code_in_a_models_option_is_not_imported_unasked(folder, tmp_path):
    with pytest.raises(UserError, match="--model=not_installed:Block"):
        cifar_jax.load(edited(folder, tmp_path / "run", model={"block": "not_installed:Block"}))


def test_loading_imports_a_users_model_only_when_named(tmp_path, images):
    config = tiny_config({"train.max_steps": 2})
    overrides.override(config, {"model.name": "own_models:Plain"})
    expected = cifar_jax.train(config, tmp_path).predict(images)
    with pytest.raises(UserError, match="--model=own_models:Plain"):
        cifar_jax.load(tmp_path)
    run = cifar_jax.load(tmp_path, model="own_models:Plain")
    np.testing.assert_array_equal(run.predict(images), expected)
    assert run.features(images).shape == (103, 16)
