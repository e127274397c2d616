import dataclasses
import subprocess
import sys
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax.flatten_util import ravel_pytree

from cifar_jax.errors import UserError
from cifar_jax.models import create_model, list_models, model_options
from cifar_jax.models.head import head_path, logits_and_features
from cifar_jax.models.network import Network

KEY = jax.random.key(0)
PUBLISHED = [  # name, options, input side, classes, trainable parameters
    ("vgg", {}, 32, 10, 25_572_490),
    ("small_cnn", {}, 32, 10, 2_721_354),
    ("small_cnn", {"batch_norm": True}, 32, 10, 2_721_802),
    ("small_cnn_residual", {}, 32, 10, 4_781_578),
    ("very_deep", {}, 24, 10, 5_745_738),
    ("nin", {}, 24, 10, 2_444_586),
    ("vgg_bn_drop", {}, 32, 10, 14_991_946),
    ("vgg19_bn", {}, 32, 10, 20_035_018),
    ("periscope_base", {}, 117, 100, 2_689_476),
    ("periscope_deeper", {}, 117, 100, 4_824_372),
    ("periscope_smarter", {}, 117, 100, 4_826_084),
    ("periscope_slim", {}, 117, 100, 733_604),
    ("periscope_choosy", {}, 117, 100, 4_799_972),
    ("periscope_cslim", {}, 117, 100, 706_468),
    ("periscope_gooey", {}, 117, 100, 2_597_028),
    ("resnet18", {}, 32, 10, 11_173_962),
    ("resnet34", {}, 32, 10, 21_282_122),
    ("resnet50", {}, 32, 10, 23_520_842),
    ("convnext", {}, 32, 1000, 28_589_128),
    ("wrn_28_10", {}, 32, 10, 36_479_194),
    ("wrn_28_10", {"depth": 16, "width": 0.4}, 32, 10, 2_748_890),
]
LEAST_SIDES = {  # the others take any size
    "vgg": 8,
    "very_deep": 8,
    "nin": 5,
    "vgg19_bn": 16,
    "periscope_base": 36,
    "periscope_deeper": 85,
    "periscope_smarter": 85,
    "periscope_slim": 77,
    "periscope_choosy": 85,
    "periscope_cslim": 77,
    "periscope_gooey": 117,
    "convnext": 8,
}


def miniature(name, **options):
    defaults = model_options(name)
    small = {"depth": 10} if name == "wrn_28_10" else {}
    if "width" in defaults:
        small["width"] = 1 / 16 if defaults["width"] == 1 else 8
    if "widths" in defaults:
        small["widths"] = (8, 8)
    if "depths" in defaults:
        small["depths"] = (1, 1)
    if name == "vit":
        small = {"depth": 2, "token_size": 12, "hidden": 8}
    return create_model(name, num_classes=3, **small | options)


def batch(side, count=2):
    return jax.ShapeDtypeStruct((count, side, side, 3), jnp.float32)


def shapes(model, images):
    return jax.eval_shape(partial(model.init, train=False), KEY, images)


@cache
def initialised(name, side, **options):
    model = miniature(name, **options)
    images = np.random.default_rng(0).normal(size=(6, side, side, 3)).astype(np.float32)
    # This generator compiles far sooner than the default one.
    key = jax.random.key(0, impl="unsafe_rbg")
    return model, jax.jit(partial(model.init, train=False))(key, images), images


def training_loss(model, variables, images, params):
    logits, _ = model.apply(
        {**variables, "params": params},
        images,
        train=True,
        rngs={"dropout": KEY},
        mutable=["batch_stats"],
    )
    labels = jax.nn.one_hot(jnp.arange(len(images)) % 3, 3)
    return -(labels * jax.nn.log_softmax(logits)).sum(axis=1).mean()


@pytest.mark.parametrize(("name", "options", "side", "classes", "count"), PUBLISHED)
def test_parameter_counts(name, options, side, classes, count):
    params = shapes(create_model(name, num_classes=classes, **options), batch(side))["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


@pytest.mark.parametrize("name", list_models())
def test_every_model_traces_under_every_transformation(name):
    model = miniature(name, dtype=jnp.bfloat16)
    images = batch(LEAST_SIDES.get(name, 9))
    variables = shapes(model, images)
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype("float32")}

    def everything(variables, images):
        params = variables["params"]
        # No axis is bound here, so a BatchNorm that named one would fail.
        gradient = jax.grad(partial(training_loss, model, variables, images))
        _, curvature = jax.jvp(gradient, (params,), (params,))
        return curvature, jax.vmap(partial(logits_and_features, model, variables))(images[:, None])

    curvature, (logits, features) = jax.eval_shape(everything, variables, images)
    assert jax.tree.map(jnp.shape, curvature) == jax.tree.map(jnp.shape, variables["params"])
    assert (logits.shape, logits.dtype) == ((2, 1, 3), jnp.float32)
    head_inputs = variables["params"]["head"]["kernel"].shape[0]
    assert (features.shape, features.dtype) == ((2, 1, head_inputs), jnp.float32)


@pytest.mark.parametrize(("name", "least"), LEAST_SIDES.items())
def test_images_one_pixel_too_small_are_refused_with_the_remedy(name, least):
    with pytest.raises(UserError, match=rf"{least}x{least}.*data\.image_size"):
        shapes(miniature(name), batch(least - 1))


@pytest.mark.parametrize("name", ["small_cnn", "vgg_bn_drop", "resnet18", "wrn_28_10", "vit"])
def test_some_take_any_shape(name):
    images = jax.ShapeDtypeStruct((2, 1, 5, 3), jnp.float32)
    logits, _ = jax.eval_shape(partial(miniature(name).init_with_output, train=False), KEY, images)
    assert logits.shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "side", "options"),
    [("small_cnn_residual", 8, {"batch_norm": True, "dropout": 0.1}), ("periscope_base", 36, {})],
)
def test_training_under_plain_jit_lowers_the_loss(name, side, options):
    model, variables, images = initialised(name, side, **options)

    @jax.jit
    def step(params):
        loss, gradient = jax.value_and_grad(partial(training_loss, model, variables, images))(
            params
        )
        return jax.tree.map(lambda p, g: p - 0.02 * g, params, gradient), loss

    params, first = step(variables["params"])
    for _ in range(100):
        params, last = step(params)
    assert last < first / 2


def test_jvp_and_hessian_vector_products_match_finite_differences():
    model, variables, images = initialised("small_cnn", 8, batch_norm=True)
    flat, unravel = ravel_pytree(variables["params"])
    direction = np.random.default_rng(0).normal(size=flat.shape).astype(np.float32)
    step = 2e-5 * direction
    function = jax.value_and_grad(lambda x: training_loss(model, variables, images, unravel(x)))
    probe = jax.jit(lambda x: jax.jvp(function, (x,), (direction,)))
    (_, gradient), (slope, curvature) = probe(flat)
    np.testing.assert_allclose(slope, gradient @ direction, rtol=1e-3)
    difference = (probe(flat + step)[0][1] - probe(flat - step)[0][1]) / 4e-5
    assert np.linalg.norm(curvature - difference) < 0.02 * np.linalg.norm(difference)


def test_features_feed_the_head_and_bfloat16_stays_close():
    model, variables, images = initialised("small_cnn", 8, batch_norm=True)
    logits, features = jax.jit(partial(logits_and_features, model))(variables, images)
    head = variables["params"]["head"]
    np.testing.assert_allclose(features @ head["kernel"] + head["bias"], logits, atol=1e-5)
    half = partial(model.clone(dtype=jnp.bfloat16).apply, variables, train=False)
    one_by_one = jax.jit(jax.vmap(half))(images[:, None])[:, 0]
    assert 0 < abs(one_by_one - logits).max() < 0.05 * abs(logits).max()


def test_nin_starts_from_torchs_ranges_with_a_positive_head():
    params = jax.device_get(initialised("nin", 9)[1]["params"])
    for layer in params.values():
        bound = layer["kernel"][..., 0].size ** -0.5
        assert 0.9 * bound < abs(layer["kernel"]).max() <= bound
        assert 0 < abs(layer["bias"]).max() <= bound
    assert min(params["head"]["kernel"].min(), params["head"]["bias"].min()) >= 0


@pytest.mark.parametrize(
    ("name", "rates", "constants"),
    [
        ("very_deep", [0.25] * 3 + [0.5] * 2, set()),
        ("vgg_bn_drop", [0.3] + [0.4] * 7 + [0.5] * 2, {(0.9, 1e-5, "devices")}),
        ("periscope_cslim", [0.5] * 2, {(0.9, 1e-4, "devices")}),
    ],
)
def test_dropout_rates_and_batch_norm_constants(name, rates, constants):
    layers = {}

    def record(method, args, kwargs, context):
        layers[context.module.path] = context.module
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        shapes(miniature(name, axis_name="devices"), batch(LEAST_SIDES.get(name, 8)))
    assert [m.rate for m in layers.values() if isinstance(m, nn.Dropout)] == pytest.approx(rates)
    norms = [m for m in layers.values() if isinstance(m, nn.BatchNorm)]
    assert {(m.momentum, m.epsilon, m.axis_name) for m in norms} == constants


class Top(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes)(inputs=nn.Dense(7)(x))


class Own(nn.Module):
    num_classes: int
    sizes: tuple
    dtype: jnp.dtype = jnp.float32
    axis_name: str | None = None

    def setup(self):
        self.top = Top(self.num_classes)

    def __call__(self, x, *, train):
        return self.top(x).mean(axis=(1, 2))


class Headless(Network):
    def __call__(self, x, *, train):
        return x.mean(axis=(1, 2))


def test_a_users_own_model_is_built_and_its_head_found():
    model = create_model(f"{__name__}:Own", num_classes=4, sizes=[1, 2])
    assert model.sizes == (1, 2)
    assert model_options(f"{__name__}:Own") == {"sizes": dataclasses.MISSING}
    variables = shapes(model, batch(5))
    path = head_path(model, batch(5))
    assert flatten_dict(variables["params"])[(*path, "kernel")].shape == (7, 4)
    _, features = jax.eval_shape(partial(logits_and_features, model), variables, batch(5))
    assert features.shape == (2, 7)
    with pytest.raises(UserError, match="Dense"):
        head_path(Headless(3), batch(5))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet_18", {}, "Did you mean resnet18"),
        ("models/mine.py:Net", {}, "package.module:name"),
        ("no_such_module:Net", {}, "PYTHONPATH"),
        ("json:loads", {}, "not a subclass of flax.linen.Module"),
        (f"{__name__}:Top", {}, "num_classes, dtype, axis_name"),
        (f"{__name__}:Own", {}, "sizes"),
        ("small_cnn", {"widht": 2}, "Did you mean width"),
        ("small_cnn", {"width": 0}, "model.width"),
        ("small_cnn", {"width": "wide"}, "model.width"),
        ("small_cnn", {"dropout": 1}, "model.dropout"),
        ("small_cnn", {"kernel_size": 2.5}, "model.kernel_size"),
        ("small_cnn", {"batch_norm": "no"}, "model.batch_norm"),
        ("wrn_28_10", {"depth": 20}, "6n"),
        ("sprint", {"widths": 64}, "model.widths"),
        ("resnet18", {"depths": (2, 0, 2, 2)}, "model.depths"),
        ("resnet18", {"drop_path": 1}, "model.drop_path"),
        ("resnet18", {"block": "json:loads"}, "subclass of cifar_jax.models.resnet.Block"),
        ("resnet18.a1_in1k", {}, "Did you mean timm/resnet18.a1_in1k"),
        ("vit", {"pool": "max"}, "token, mean, both"),
        ("vit", {"heads": 5}, "model.heads"),
    ],
)
def test_mistakes_name_the_remedy(name, options, message):
    with pytest.raises(UserError, match=message):
        create_model(name, num_classes=10, **options)


def test_models_import_nothing_heavier_than_jax_and_flax():
    script = """
import sys
from cifar_jax.models import create_model
from cifar_jax.models import list_models
names = list_models()
assert "jax" not in sys.modules
import flax.linen
before = set(sys.modules)
for name in names:
    create_model(name, num_classes=10)
added = {name.partition(".")[0] for name in set(sys.modules) - before}
allowed = {"cifar_jax", "jax", "flax", "llvmlite", "platformdirs"}
assert added - sys.stdlib_module_names <= allowed, added
assert "flax.nnx" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_nnx_bridge_gives_the_same_logits():
    try:
        from flax import nnx
    except (ImportError, AttributeError, TypeError):
        pytest.skip("this Flax's nnx does not import beside this JAX")
    model, _, images = initialised("small_cnn", 8, batch_norm=True)

    @jax.jit
    def both(images):
        rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))
        wrapped = nnx.bridge.ToNNX(model, rngs=rngs).lazy_init(images, train=False)
        wrapped(images, train=True, mutable=["batch_stats"])
        variables = {
            "params": nnx.to_pure_dict(nnx.state(wrapped, nnx.Param)),
            "batch_stats": nnx.to_pure_dict(nnx.state(wrapped, nnx.BatchStat)),
        }
        logits = wrapped(images, train=False), model.apply(variables, images, train=False)
        return logits, variables["batch_stats"]["BatchNorm_0"]["mean"]

    logits, running_mean = both(images)
    np.testing.assert_allclose(*logits, atol=1e-6)
    assert running_mean.any()
