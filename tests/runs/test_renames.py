from functools import partial

import jax
import numpy as np
import optax
import pytest

from cifar_jax.models import create_model
from cifar_jax.models.head import variable_shapes
from cifar_jax.runs.renames import from_format_1, to_format_1

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
RESNET = {"name": "resnet18", "width": 1 / 16}


def random_format_1_variables(model, options):
    generator = np.random.default_rng(1)

    def draw(path, leaf):
        low, high = (0.5, 1) if path[-1].key in ("var", "scale") else (-0.3, 0.3)
        return generator.uniform(low, high, leaf.shape).astype(np.float32)

    shapes = to_format_1(variable_shapes(model, IMAGES), options)
    return jax.tree_util.tree_map_with_path(draw, shapes)


@pytest.mark.parametrize(
    ("options", "expected"),  # The logits are those of commit 8f39604, for the same variables.
    [
        (RESNET, [-1.347448, 0.350900, -1.136453]),
        ({"name": "wrn_28_10", "width": 0.025, "depth": 16}, [-0.387329, -0.233887, -0.302260]),
        # At this width, the first block's shortcut has no convolution.
        ({"name": "wrn_28_10", "width": 0.1, "depth": 10}, [0.403647, -6.716669, -9.637279]),
    ],
)
def test_renamed_variables_predict_as_they_did(options, expected):
    model = create_model(**options, num_classes=3)
    old = random_format_1_variables(model, options)
    assert {name.split("_")[0] for name in old["params"]} == {"Conv", "BatchNorm", "head"}
    logits = jax.jit(partial(model.apply, train=False))(from_format_1(old, options), IMAGES)
    np.testing.assert_allclose(logits[0], expected, atol=1e-3)


def test_layers_are_renamed_inside_an_optimizers_state():
    params = {"Conv_7": {"kernel": 1.0}, "head": {"bias": 2.0}}
    state = (optax.TraceState(params), optax.EmptyState(), 5)
    renamed = from_format_1(state, RESNET)
    assert renamed[0].trace == {"block1_0": {"shortcut_conv": {"kernel": 1}}, "head": {"bias": 2}}
    assert to_format_1(renamed, RESNET) == state
    assert from_format_1(state, {"name": "vgg"}) == state
