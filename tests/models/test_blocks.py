"""Blocks of one's own, stochastic depth, and running a model's features and head apart."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import linen as nn

from cifar_jax.errors import UserError
from cifar_jax.models import create_model, named_code
from cifar_jax.models.head import (
    apply_head,
    declares_head,
    head_inputs,
    layer_order,
    logits_and_features,
    variable_shapes,
)
from cifar_jax.models.network import rising_rates
from cifar_jax.models.resnet import BasicBlock, Block, ResNet

TINY = {
    "resnet18": {"depths": (1, 1), "widths": (4, 8), "stem_widths": (4,)},
    "vit": {"depth": 2, "token_size": 6, "hidden": 4},
    "convnext": {"depths": (1, 1), "widths": (4, 8)},
    "nin": {"width": 1 / 32},
}
RESNET = TINY["resnet18"]
IMAGES = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype(np.float32)


class Excited(BasicBlock):
    def branch(self, x, train):
        y = super().branch(x, train)
        return y * nn.sigmoid(nn.Dense(y.shape[-1], name="gate")(y.mean((1, 2), keepdims=True)))


class ExcitedNet(ResNet):
    block: type[Block] = Excited


class IgnoresStride(Block):
    def branch(self, x, train):
        return nn.Dense(self.features)(x)


class SecondHead(ResNet):
    @nn.compact
    def __call__(self, images, *, train):
        return nn.Dense(2, name="second")(super().__call__(images, train=train))


def random_variables(model):
    draw = np.random.default_rng(1).uniform
    return jax.tree_util.tree_map_with_path(
        lambda path, leaf: draw(0.5 if path[-1].key == "var" else -1, 1, leaf.shape).astype("f"),
        variable_shapes(model, IMAGES),
    )


def logits(model, variables):
    return jax.jit(partial(model.apply, train=False))(variables, IMAGES)


def test_a_block_of_ones_own_takes_effect_however_it_is_given():
    plain = create_model("resnet18", num_classes=3, **RESNET)
    by_class = create_model("resnet18", num_classes=3, block=Excited, **RESNET)
    by_name = create_model("resnet18", num_classes=3, block=f"{__name__}:Excited", **RESNET)
    subclass = create_model(f"{__name__}:ExcitedNet", num_classes=3, **RESNET)
    assert by_class == by_name
    assert subclass.block is Excited
    assert declares_head(subclass)

    variables = random_variables(subclass)
    without_gates = logits(plain, variables)
    assert abs(logits(subclass, variables) - without_gates).max() > 0.01
    for block in ("block0_0", "block1_0"):
        variables["params"][block]["gate"]["bias"] += 1e4  # wide open
    np.testing.assert_allclose(logits(by_name, variables), without_gates, rtol=1e-4, atol=1e-5)


def test_all_code_that_a_model_imports_is_named():
    assert named_code({"name": "resnet18", "block": "bottleneck"}) == []
    assert named_code({"name": "timm/resnet18.a1_in1k"}) == []
    assert named_code({"name": "mine:Net", "block": "mine:Block"}) == ["mine:Net", "mine:Block"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": IgnoresStride}, r"IgnoresStride.branch gave shape \(4, 8, 8, 8\).*stride 2"),
        ({"block": Block}, r"branch\(self, x, train\)"),
        ({"depths": (1, 1, 1)}, "one number for each stage"),
    ],
)
def test_a_faulty_resnet_is_refused_before_anything_is_computed(options, message):
    with pytest.raises(UserError, match=message):
        variable_shapes(create_model("resnet18", num_classes=3, **RESNET | options), IMAGES)


@pytest.mark.parametrize("name", ["resnet18", "vit", "convnext"])
def test_stochastic_depth_drops_whole_branches_for_single_images(name):
    model = create_model(name, num_classes=3, drop_path=0.5, **TINY[name])
    train = partial(model.apply, train=True, mutable=["batch_stats"])
    copies = np.repeat(IMAGES[:1], 32, axis=0)
    outputs, _ = jax.jit(train)(
        random_variables(model), copies, rngs={"dropout": jax.random.key(0)}
    )
    # The first block is never dropped. The second has one branch, or in a ViT two.
    alike = abs(outputs[:, None] - outputs).max(axis=-1) < 1e-4
    assert len(np.unique(alike, axis=0)) == (4 if name == "vit" else 2)


def test_the_rate_of_stochastic_depth_rises_from_zero():
    assert list(rising_rates(0.3, 4)) == pytest.approx([0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize("name", ["vit", "nin"])
def test_the_head_alone_turns_cached_features_into_the_logits(name):
    model = create_model(name, num_classes=3, **TINY[name])
    variables = random_variables(model)
    cached = jax.jit(partial(head_inputs, model))(variables, IMAGES)
    head = {"params": {"head": variables["params"]["head"]}}
    alone = jax.jit(partial(apply_head, model))(head, cached)
    np.testing.assert_allclose(alone, logits(model, variables), rtol=1e-4, atol=1e-5)


def test_a_subclass_with_a_call_of_its_own_is_searched_for_its_head():
    model = SecondHead(3, **RESNET)
    shapes = variable_shapes(model, IMAGES)
    outputs, features = jax.eval_shape(partial(logits_and_features, model), shapes, IMAGES)
    assert (outputs.shape, features.shape) == ((4, 2), (4, 3))
    assert layer_order(model, IMAGES) == ["stem", "block0_0", "block1_0", "head", "second"]
    with pytest.raises(UserError, match="define features"):
        head_inputs(model, shapes, IMAGES)
