import dataclasses
import json

import numpy as np
import pytest
from datasets import pixels, write_npz
from predictions import NumPyBackend, edited
from scipy.special import softmax
from tiny import tiny_config

import cifar_jax
from cifar_jax import metrics
from cifar_jax.config.tree import fill_in
from cifar_jax.data import Split
from cifar_jax.inference import calibration
from cifar_jax.inference.ensemble import Answers, Views, combine
from cifar_jax.inference.loading import recipe_views
from cifar_jax.inference.net import Net
from cifar_jax.training import summaries


def answers(logits):
    """From logits [V, N, C]."""
    weights = np.full(len(logits), 1 / len(logits), np.float32)
    return Answers(softmax(logits, axis=-1).astype(np.float32), weights)


def arrows(count, seed=0):
    """The bright half tells the class, so a mirror image belongs to the other one."""
    labels = np.arange(count) % 2
    images = np.random.default_rng(seed).integers(0, 60, (count, 8, 8, 3), np.uint8)
    images[labels == 0, :, :4] += 180
    images[labels == 1, :, 4:] += 180
    return images, labels


@pytest.mark.parametrize("temperature", [0.1, 0.5, 3.0])
@pytest.mark.parametrize(("views", "rule"), [(1, "mean"), (4, "mean"), (3, "median")])
def test_the_fit_calibrates_images_that_it_did_not_see(temperature, views, rule):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 3, (8000, 10))
    labels = generator.multinomial(1, softmax(logits, axis=-1)).argmax(-1)
    seen = temperature * (logits + generator.normal(0, 0.7 * (views > 1), (views, 8000, 10)))
    fitted = calibration.fit_temperature(answers(seen[:, :1000]), labels[:1000], rule)
    assert fitted == pytest.approx(temperature, rel=0.1)
    unseen = combine([answers(seen[:, 1000:] / fitted)], rule)
    assert metrics.Outcomes.of(unseen, labels[1000:]).scores()["calibration_error"] < 0.03


@pytest.mark.parametrize(("count", "most"), [(1, 0.9), (4, 0.97), (40, 0.998)])
def test_certainty_is_earned_by_the_number_of_right_answers(count, most):
    logits = np.tile([1.5, 0.0], (1, count, 1))
    fitted = calibration.fit_temperature(answers(logits), np.zeros(count, int))
    assert softmax(logits[0, 0])[0] < softmax(logits[0, 0] / fitted)[0] < most


def test_a_net_that_is_certain_and_right_or_knows_nothing_is_left_alone():
    for margin in (0.0, 500.0):
        assert calibration.fit_temperature(answers([[[margin, 0]] * 9]), np.zeros(9, int)) == 1


@pytest.mark.parametrize(
    ("recipe", "changes", "expected"),
    [
        ("fast94", {}, "shifts"),
        ("very_deep", {}, "crops36"),
        ("periscope", {}, "crops18"),
        ("wrn", {}, "mirror"),
        ("wrn", {"flip": "none"}, "plain"),
        ("fast94", {"flip": "none"}, "shifts without mirroring"),
        ("fast94", {"pad": 0}, "mirror"),
        ("periscope", {"flip": "none", "random_crop": False}, "plain"),
    ],
)
def test_views_are_those_that_training_showed(recipe, changes, expected):
    config = cifar_jax.get_config(recipe)
    config.augment.update(changes)
    assert str(recipe_views(config)) == expected


def chosen_views(logits, images, labels):
    backend, views = NumPyBackend(logits), Views("shifts")
    found = calibration.held_out_answers(backend, views, Split.from_arrays(images, labels))
    return str(calibration.choose_views(backend, views, *found, "mean")[0])


def test_validation_drops_only_the_views_that_hurt():
    def halves(x):
        return np.stack([x[:, :, :4].mean((1, 2, 3)), x[:, :, 4:].mean((1, 2, 3))], -1) / 100

    images, labels = arrows(60)
    assert chosen_views(halves, images, labels) == "shifts without mirroring"
    assert chosen_views(halves, images[:2], 1 - labels[:2]) == "shifts"  # too few to tell

    def sideways(x):  # right on any view that is not shifted, and surely wrong on the others
        shifted = x[:, 0, 3, 1] > 0
        return np.eye(2)[(x[:, 4, 4, 0] > 0).astype(int)] * np.where(shifted, -9, 1)[:, None]

    images = np.zeros((60, 8, 8, 3), np.uint8)
    images[labels == 1, :, :, 0], images[:, 1, :, 1] = 200, 200
    assert chosen_views(sideways, images, labels) == "mirror"


@pytest.fixture(scope="module")
def arrow_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrows")
    write_npz(folder / "arrows.npz", arrows(302), test=arrows(40, seed=1))
    config = tiny_config({"data.source": folder / "arrows.npz", "train.epochs": 1})
    fill_in(config, "predict.views", "mirror")  # as a recipe has it
    return cifar_jax.train(config, folder / "run")


def test_arrows_are_not_mirrored_unless_asked(arrow_run, cli):
    folder, summary = arrow_run.folders[0].path, arrow_run.summary

    def accuracy(*flags):
        return json.loads(cli("evaluate", folder, "--json", *flags)[1])["accuracy"]

    assert (summary["views"], summary["test_accuracy"], accuracy()) == ("plain", 1, 1)
    assert accuracy("--split=val") == summary["val_accuracy"] == 1
    assert accuracy("--views=mirror") < 0.8


def test_validation_overrules_training_and_the_summary_follows(arrow_run, tmp_path):
    claims_flips = edited(arrow_run.folders[0].path, tmp_path / "run", augment={"flip": "random"})
    (claims_flips / calibration.FILE).unlink()
    run = cifar_jax.load(claims_flips, devices=2)
    assert str(run.members[0].views) == "mirror"
    val = Split.from_arrays(*arrows(40, seed=2))
    summary, _ = summaries.of_run(run, val=val, test=None, facts={})
    assert (summary["views"], summary["val_accuracy"]) == ("plain", 1)
    assert str(cifar_jax.load(claims_flips).members[0].views) == "plain"

    run.config.predict.choose_views = run.config.predict.calibrate = False
    summary, _ = summaries.of_run(run, val=val, test=None, facts={})
    assert (summary["views"], summary["temperature"]) == ("mirror", 1)


def test_a_run_keeps_a_temperature_that_lowers_the_loss_on_unseen_images(tiny_run, digits):
    folder, net = tiny_run.folders[0].path, tiny_run.nets[0]
    assert cifar_jax.load(folder).temperature == net.temperature == tiny_run.summary["temperature"]
    raw = dataclasses.replace(net, temperature=1.0).score(digits.test)
    assert net.score(digits.test)["loss"] < raw["loss"] - 0.01
    assert net.score(digits.test)["accuracy"] == raw["accuracy"]
    images = pixels(digits.test)[:5]
    np.testing.assert_allclose(net.predict(images), tiny_run.predict(images), atol=1e-5)


def test_another_epoch_does_not_borrow_the_temperature(tiny_run):
    folder, best = tiny_run.folders[0].path, tiny_run.summary["best_epoch"]
    assert best > 1
    assert cifar_jax.load(folder, checkpoint=best).temperature == tiny_run.temperature != 1
    assert cifar_jax.load(folder, checkpoint=1).temperature == 1


def test_the_summary_touches_only_the_runs_devices(arrow_run, tmp_path, monkeypatch):
    mirrored = edited(arrow_run.folders[0].path, tmp_path / "run", predict={"choose_views": False})
    used, probabilities = set(), Net.probabilities
    monkeypatch.setattr(
        Net, "probabilities", lambda net, *x: used.add(len(net.devices)) or probabilities(net, *x)
    )
    test = Split.from_arrays(*arrows(40, seed=1))
    summary, _ = summaries.of_run(
        cifar_jax.load(mirrored, devices=2), val=None, test=test, facts={}
    )
    assert summary["test_accuracy"] < summary["test_accuracy_plain"] == 1
    assert used == {2}
