"""Users' own loss, optimizer, augmentation, callbacks, blocks and arrays."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import pixels
from tiny import assert_same_weights, tiny_flags, train, untimed, weights

import cifar_jax
from cifar_jax.errors import UserError

OWN_CODE = """
import flax.linen as nn, jax.numpy as jnp, optax
from cifar_jax.models.resnet import BasicBlock

def loss(logits, targets): return optax.softmax_cross_entropy(logits, targets) ** 1
def optimizer(rate): return optax.lion(rate, b1=0.9)
def augment(key, images): return images * 1.0
def callback(epoch): print("heard", epoch["epoch"])

activation = jnp.square

class Flat(nn.Module):
    num_classes: int
    dtype: object = None
    axis_name: object = None

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.num_classes)(activation(x).reshape(len(x), -1))

class Block(BasicBlock):
    def branch(self, x, train):
        return nn.relu(super().branch(x, train))
"""
OWN_PARTS = {"loss.name": "mine:loss", "optimizer.name": "mine:optimizer"}
OWN_PARTS |= {"augment.custom": "mine:augment", "log.callbacks": "mine:callback"}
OWN_BLOCK = {"model.name": "resnet18", "model.block": "mine:Block", "train.epochs": 1}
OWN_BLOCK |= {"model.depths": "1,", "model.widths": "4,", "model.stem_widths": "4,"}


@pytest.fixture
def write_code(tmp_path, monkeypatch):
    """Writes the module `mine`, with one piece of its text replaced."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        (tmp_path / "mine.py").write_text(OWN_CODE.replace(old, new))
        sys.modules.pop("mine", None)

    write()
    yield write
    sys.modules.pop("mine", None)


def test_parts_that_do_what_the_shipped_ones_do_give_the_same_run(tiny_run, digits, tmp_path):
    heard = []
    splits = {name: (pixels(split), split.labels) for name, split in digits.splits.items()}
    run = train(
        tmp_path,
        data=splits,
        loss=lambda logits, targets: -(targets * jax.nn.log_softmax(logits)).sum(-1),
        optimizer=lambda rate: optax.adam(rate),
        augment=lambda key, images: images,
        callbacks=[heard.append],
    )
    assert heard == run.history
    for ours, theirs in zip(untimed(tiny_run.history), untimed(run.history), strict=True):
        assert theirs == pytest.approx(ours, abs=0.02)


def test_own_loss_takes_effect(digits, tmp_path):
    def loss(logits, targets):
        return -jax.nn.log_softmax(logits)[:, favoured]

    for favoured in (3, 5):  # one function, as in a sweep over a variable that it reads
        run = train(tmp_path / str(favoured), loss=loss)
        assert set(run.predict(pixels(digits.test)).argmax(-1)) == {favoured}


def test_own_optimizer_takes_effect_at_the_scheduled_rate(tmp_path):
    def upwards(rate):
        return optax.stateless_with_tree_map(lambda gradient, _: jnp.full_like(gradient, rate))

    changes = {"schedule.name": "linear", "schedule.warmup": 0.0, "train.epochs": 1}
    train(tmp_path, changes, optimizer=upwards)
    expected = sum(0.01 * (1 - step / 8) for step in range(8))
    np.testing.assert_allclose(weights(tmp_path)["params"]["head"]["bias"], expected, rtol=1e-5)


def test_own_optimizer_may_name_the_models_layers(tiny_run, tmp_path):
    mask = {name: name == "Conv_0" for name in tiny_run.variables["params"]}
    run = train(
        tmp_path,
        optimizer=lambda rate: optax.chain(
            optax.adam(rate), optax.masked(optax.set_to_zero(), mask)
        ),
    )
    assert not run.variables["params"]["Conv_0"]["bias"].any()
    assert run.variables["params"]["head"]["bias"].any()


def test_own_augmentation_takes_effect_with_fresh_keys_and_only_in_training(digits, tmp_path):
    def noise(key, images):
        return jax.random.uniform(key, images.shape)

    run = train(tmp_path, {"train.epochs": 6}, augment=noise)
    assert run.history[-1]["train_accuracy"] < 0.2
    assert run.predict(pixels(digits.test)).std(0).max() > 0


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"loss": lambda logits: logits[:, 0]}, r"loss\.name.*positional argument"),
        ({"loss": lambda a, b: (a - b).mean()}, r"gave float32 \(\), not floats \(7,\)"),
        ({"loss": lambda a, b: (a - b) ** 2}, r"gave float32 \(7, 10\).*each example"),
        ({"loss": lambda a, b: np.asarray(a).sum(-1)}, r"loss\.name"),
        ({"optimizer": optax.lion(0.1)}, r"function of the learning rate"),
        ({"optimizer": lambda rate: rate}, r"optimizer\.name.*optax"),
        ({"augment": lambda images: images}, r"augment\(key, images\)"),
        ({"augment": lambda key, images: images[:, 1:]}, r"\(7, 7, 8, 3\), not floats"),
        ({"augment": lambda key, images: images.astype("uint8")}, r"gave uint8"),
        ({"callbacks": [lambda: None]}, r"one argument"),
        ({"callbacks": print}, r"must be a list"),
    ],
)
def test_a_wrong_part_is_explained_before_training(tmp_path, part, words):
    with pytest.raises(UserError, match=words):
        train(tmp_path / "run", **part)
    assert not (tmp_path / "run").exists()


def test_named_parts_train_and_the_run_needs_none_of_them_afterwards(write_code, tmp_path, cli):
    folder = tmp_path / "run"
    status, out, _ = cli(*tiny_flags(folder, OWN_PARTS))
    assert (status, "heard 1\nheard 2\nheard 3" in out) == (0, True)
    for edit in ("** 1", "** 2"), ("b1=0.9", "b1=0.1"), ("* 1.0", "* 0.9"):
        write_code(*edit)
        with pytest.raises(UserError, match="what the code of"):
            train(folder, OWN_PARTS)
    (tmp_path / "mine.py").unlink()
    del sys.modules["mine"]
    output = f"--output={tmp_path / 'net.stablehlo'}"
    for command in ["evaluate"], ["report"], ["export", "--format=stablehlo", output]:
        assert cli(command[0], folder, *command[1:])[0] == 0
    assert "mine" not in sys.modules


def test_an_edited_model_is_noticed_in_training_and_on_loading(write_code, tmp_path):
    variables = train(tmp_path / "run", OWN_BLOCK).variables
    write_code("def loss", "# a comment changes nothing\ndef loss")
    assert_same_weights(train(tmp_path / "run", OWN_BLOCK).variables, variables)
    write_code("nn.relu", "nn.tanh")
    with pytest.raises(UserError, match="what the code of model computes"):
        train(tmp_path / "run", OWN_BLOCK)
    with pytest.raises(UserError, match="has changed since"):
        cifar_jax.load(tmp_path / "run", model="mine:Block")
    with pytest.raises(UserError, match="--model=mine:Block"):
        cifar_jax.load(tmp_path / "run")


def test_a_model_edited_in_place_trains_by_its_new_code(write_code, tmp_path, monkeypatch):
    """As in a notebook, where the class stays the same object."""
    changes = {"model.name": "mine:Flat", "train.epochs": 1}
    before = train(tmp_path / "a", changes).history
    monkeypatch.setattr(sys.modules["mine"], "activation", jnp.sin)
    assert untimed(train(tmp_path / "b", changes).history) != untimed(before)
