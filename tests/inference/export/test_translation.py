"""JAX functions and Flax layers give the same in ONNX Runtime, in few and fast operators."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

from cifar_jax.errors import UserError
from cifar_jax.inference.export.onnx.quantizing import quantize
from cifar_jax.inference.export.onnx.writing import finish, translate
from cifar_jax.inference.onnx_file import start_session
from cifar_jax.models import create_model
from cifar_jax.models.layers import plain_xla

SHAPE = (6, 5, 8)
SLOPES = np.linspace(-0.5, 1.5, 8, dtype=np.float32)


def run(graph, inputs):
    model = finish(graph)
    onnx.checker.check_model(model, full_check=True)
    return start_session(model.SerializeToString()).run(None, {"pixels": inputs})[0]


def operators(function, shape=SHAPE):
    """Checks the translation at two batch sizes, and counts its operators."""
    inputs = 2 * np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    with plain_xla():
        expected = np.asarray(jax.jit(function)(inputs))
    assert np.ptp(expected.astype(float), axis=0).max() > 1e-3
    graph = translate(function, shape, np.float32)
    tolerance = 2e-5 * max(abs(expected).max(), 1)
    for count in (1, 3):
        np.testing.assert_allclose(run(graph, inputs[:count]), expected[:count], atol=tolerance)
    return collections.Counter(node.op_type for node in finish(graph).graph.node)


def with_random_weights(module, shape=SHAPE, **options):
    """The module as a function. Gains and slopes have both signs, as training can leave them."""
    random = np.random.default_rng(1)

    def draw(path, leaf):
        name = path[-1].key
        if name in ("var", "scale"):
            signs = np.resize([1, 1, 1, 1, 1 if name == "var" else -1], leaf.shape)
            return np.float32(signs * random.uniform(0.7, 1.3, leaf.shape))
        deviation = (1.5 / np.prod(leaf.shape[:-1])) ** 0.5 if leaf.ndim > 1 else 0.2
        return np.float32(random.normal(0, deviation, leaf.shape))

    with plain_xla():
        shapes = jax.eval_shape(
            lambda: module.init(jax.random.key(0), jnp.zeros((1, *shape)), **options)
        )
    variables = jax.tree_util.tree_map_with_path(draw, shapes)
    return lambda x: module.apply(variables, x, **options)


class Compact(nn.Module):
    body: callable

    @nn.compact
    def __call__(self, x):
        return self.body(x)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(8)(x)), x.mean(-1)


def scanned(x):
    steps = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    x, means = steps()(x, None)
    return x + jnp.moveaxis(means, 0, -1)[..., :1]


def squeeze_and_excite(x):
    x = nn.Conv(8, (3, 3))(x)
    gates = nn.sigmoid(nn.Dense(8)(nn.relu(nn.Dense(2)(x.mean((1, 2))))))
    return nn.Conv(8, (1, 1))(x * gates[:, None, None])


FUNCTIONS = {
    "activations": lambda x: jnp.stack(
        [f(x) for f in (nn.elu, nn.selu, nn.celu, nn.softplus, nn.soft_sign, jax.nn.mish)], -1
    ),
    "more activations": lambda x: jnp.concatenate(
        [f(x) for f in (nn.glu, nn.log_sigmoid, nn.hard_tanh, nn.hard_sigmoid, nn.log_softmax)], -1
    ),
    "maths": lambda x: jnp.sin(x) ** 3 + jnp.expm1(x / 4) * jnp.round(x) + (x * x + 1) ** -0.3,
    "remainders": lambda x: x % 1.5 + x.astype(jnp.int32) // 2 + lax.round(x),
    "logic": lambda x: jnp.where(
        (x > 0) & ~(x > 1) | (x != x[:, ::-1]).all(-1, keepdims=True), x, 0
    ),
    "slices": lambda x: (
        x[:, 4:0:-2, -1, None, 1::3] + lax.dynamic_slice_in_dim(x, 1, 3, 3)[:, :2, :1]
    ),
    "lookups": lambda x: x[:, np.array([3, 0, 0])][..., np.array([[7, 1], [2, 2]])],
    "lookups by value": lambda x: jnp.take_along_axis(x, x.argmax(2)[:, :, None], 2),
    "embedding": lambda x: jnp.asarray(np.eye(8, dtype=np.float32) * SLOPES)[x.argmin(-1)],
    "updates": lambda x: x.at[..., 0].set(1).at[:, np.array([1, 3])].add(x[:, :2]),
    "pads": lambda x: jnp.pad(
        jnp.pad(x, ((0, 0), (1, 2), (2, 0), (0, 0)), "reflect"),
        ((0, 0), (1, 0), (0, 0), (0, 1)),
        constant_values=2,
    ),
    "moves": lambda x: jnp.tile(
        jnp.roll(jnp.rot90(x, axes=(1, 2)), 2, 1).repeat(2, -1), (1, 2, 1, 1)
    ),
    "len": lambda x: jnp.concatenate([jnp.ones((len(x), 1)), x.reshape(len(x), -1)], 1),
    "merged batch": lambda x: x.reshape(-1, 5, 8).cumsum(1).reshape(-1, 30, 8),
    "statistics": lambda x: jnp.median(x, 1) + x.std(1) + x.min(1) + jnp.linalg.norm(x, axis=1),
    "products": lambda x: jnp.einsum("nhwc,nhvc,cd->ndwv", x, x, np.outer(SLOPES, SLOPES[:3])),
    "constant first": lambda x: np.outer(SLOPES, SLOPES[:5]) @ x,
    "resize": lambda x: sum(
        jax.image.resize(x, (len(x), 9, 3, 8), m) for m in ("nearest", "linear")
    ),
    "pools": lambda x: (
        nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False)
        + nn.max_pool(x, (3, 2), padding="SAME")
        + nn.pooling.min_pool(x, (2, 2), padding="SAME")
    ),
    "pool along one axis": lambda x: nn.max_pool(x.reshape(len(x), 30, 8), (3,), (2,)),
    "by platform": lambda x: lax.platform_dependent(
        x, tpu=jnp.sin, default=jax.checkpoint(jnp.cos)
    ),
    "loop": lambda x: lax.fori_loop(0, 3, lambda i, y: y * 0.5 + i, lax.stop_gradient(x)),
    "nearly relu": lambda x: jnp.where(x > 0, jnp.minimum(x, 50), 0.1 * x) + jnp.where(x > 1, x, 0),
}
LAYERS = {
    "convolutions": lambda x: nn.Conv(6, (3, 2), 2, feature_group_count=2)(
        nn.Conv(4, (3, 3), kernel_dilation=2, padding="CIRCULAR")(x)
    ),
    "transposed": lambda x: nn.ConvTranspose(4, (3, 3), (2, 2))(x),
    "one-dimensional": lambda x: nn.Conv(4, (3,), padding="CAUSAL")(x.reshape(len(x), 30, 8)),
    "norms": lambda x: nn.RMSNorm()(nn.InstanceNorm()(nn.GroupNorm(2)(nn.Conv(8, (1, 1))(x)))),
    "norm before padding": lambda x: nn.Conv(4, (3, 3))(nn.BatchNorm(True)(x)),
    "norm before a valid layer": lambda x: nn.Conv(4, (3, 3), padding=0)(nn.BatchNorm(True)(x)),
    "norm after a pool": lambda x: nn.BatchNorm(True)(nn.max_pool(nn.Conv(8, (3, 3))(x), (2, 2))),
    "norm before flattening": lambda x: nn.Dense(3)(nn.BatchNorm(True)(x).reshape(len(x), -1)),
    "recurrent": lambda x: nn.RNN(nn.GRUCell(4))(x.reshape(len(x), 6, 40)),
    "scan": scanned,
    "squeeze and excite": squeeze_and_excite,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    operators(FUNCTIONS[name])


@pytest.mark.parametrize("name", LAYERS)
def test_plain_flax_layers(name):
    operators(with_random_weights(Compact(LAYERS[name])))


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (nn.relu, "Relu"),
        (nn.relu6, "Clip"),
        (nn.leaky_relu, "LeakyRelu"),
        (lambda x: jnp.maximum(x, x / 5), "LeakyRelu"),
        (lambda x: x * jnp.where(x >= 0, 1, SLOPES), "PRelu"),
        (nn.hard_swish, "HardSwish"),
        (nn.gelu, "Gelu"),
        (lambda x: nn.gelu(x, approximate=False), "Gelu"),
        (lambda x: x * (1 + lax.erf(x / 2**0.5)) / 2, "Gelu"),
        (nn.softmax, "Softmax"),
        (nn.LayerNorm(), "LayerNormalization"),
        (nn.LayerNorm(epsilon=0.1, use_fast_variance=False), "LayerNormalization"),
    ],
)
def test_one_operator_however_it_is_spelt(function, operator):
    function = with_random_weights(function) if isinstance(function, nn.Module) else function
    assert operators(function) == {operator: 1}


def test_attention_keeps_its_softmax_and_its_layers():
    attention = Compact(
        lambda x: nn.MultiHeadAttention(2)(nn.LayerNorm()(x.reshape(len(x), 30, 8)))
    )
    found = operators(with_random_weights(attention))
    assert (found["Gemm"], found["MatMul"], found["Softmax"]) == (4, 2, 1)


FAMILIES = {
    "vgg": (16, {"width": 0.0625}),
    "small_cnn_residual": (10, {"width": 0.25, "batch_norm": True}),
    "very_deep": (8, {"width": 0.125}),
    "nin": (8, {"width": 0.125}),
    "vgg_bn_drop": (12, {"width": 0.125}),
    "periscope_base": (40, {"width": 0.25}),
    "periscope_cslim": (77, {"width": 0.25}),
    "periscope_gooey": (117, {"width": 0.25}),
    "resnet18": (12, {"width": 0.125}),
    "wrn_28_10": (8, {"depth": 10, "width": 0.1}),
    "resnet50": (32, {"width": 0.125, "depths": (1, 1, 1, 1)}),
    "sprint": (16, {"widths": (8, 16, 16), "depth": 3}),
}


CHANNELS_LAST = {  # Their LayerNorms and dense layers need transposes, as they do in PyTorch.
    "convnext": (16, {"depths": (1, 1), "widths": (8, 16)}),
    "vit": (14, {"depth": 2, "token_size": 12, "hidden": 16, "layer_scale": True, "registers": 1}),
}


def family(name):
    size, options = (FAMILIES | CHANNELS_LAST)[name]
    model = create_model(name, num_classes=10, **options)
    return with_random_weights(model, (size, size, 3), train=False), (size, size, 3)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_layers_with_nothing_between(name):
    found = operators(*family(name))
    assert found["Transpose"] <= 2  # at the input, and before flattening
    assert not {"Where", "Sub", "Div", "Sqrt", "Pad", "Expand"} & set(found)
    if name in ("vgg_bn_drop", "resnet18", "wrn_28_10"):
        assert found["Mul"] == 0  # All their BatchNorms are in convolutions.


@pytest.mark.parametrize(("name", "softmaxes"), [("convnext", 0), ("vit", 2)])
def test_backbones_keep_their_norms_and_activations_whole(name, softmaxes):
    found = operators(*family(name))
    assert (found["LayerNormalization"], found["Gelu"], found["Softmax"]) == (5, 2, softmaxes)
    assert not {"Sub", "Div", "Sqrt", "Erf", "Exp"} & set(found)


def runtime_operators(graph, folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "ran.onnx"), 3
    onnxruntime.InferenceSession(finish(graph).SerializeToString(), options)
    return collections.Counter(node.op_type for node in onnx.load(folder / "ran.onnx").graph.node)


def logits(graph, pixels):
    values = np.log(run(graph, pixels) + 1e-30)
    return values - values.mean(-1, keepdims=True)


def relative_error(quantized, graph, pixels):
    expected = logits(graph, pixels)
    return np.linalg.norm(logits(quantized, pixels) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "name", ["vgg", "periscope_cslim", "resnet50", "wrn_28_10", "sprint", *CHANNELS_LAST]
)
def test_int8_runs_every_layer_on_integers(name, tmp_path):
    net, shape = family(name)
    graph = translate(lambda x: nn.softmax(net(x / 64 - 2)), shape)
    pixels = np.random.default_rng(0).integers(256, size=(48, *shape), dtype=np.uint8)
    quantized = quantize(graph, pixels[:40], tolerance=np.inf)
    assert quantized.integer_layers == quantized.layers - 1  # all but the head
    assert 0 < relative_error(quantized.graph, graph, pixels[40:]) < 0.15
    found = runtime_operators(quantized.graph, tmp_path)
    assert found["QLinearConv"] + found["QGemm"] == quantized.integer_layers
    assert not {"Conv", "FusedConv", "PRelu"} & set(found)


def test_int8_leaves_in_float_the_layer_that_would_cost_accuracy():
    random = np.random.default_rng(0)
    first, last = (np.float32(random.normal(0, 0.15, shape)) for shape in [(48, 48), (48, 10)])
    # The layer takes differences of numbers that are nearly equal, and rounding would drown them.
    differences = np.eye(48, dtype=np.float32) - np.roll(np.eye(48, dtype=np.float32), 1, 0)

    def net(pixels):
        x = pixels.reshape(len(pixels), 48) / 128 - 1
        x = nn.tanh((nn.tanh(x @ first) + 200 * x[:, :1]) @ differences)
        return nn.softmax(nn.tanh(x @ first) @ last)

    graph = translate(net, (4, 4, 3))
    pixels = random.integers(256, size=(300, 4, 4, 3), dtype=np.uint8)
    everything, chosen = quantize(graph, pixels[:200], np.inf), quantize(graph, pixels[:200])
    assert (everything.integer_layers, chosen.integer_layers) == (3, 2)
    assert relative_error(everything.graph, graph, pixels[200:]) > 0.3
    assert relative_error(chosen.graph, graph, pixels[200:]) < 0.05


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: lax.lgamma(x), r"operation lgamma, at .*test_translation.py:\d+"),
        (lambda x: x - x.mean(0), "operation reduce_sum along the batch"),
        (lambda x: lax.while_loop(lambda y: y[0, 0] < 1, jnp.exp, x), "operation while"),
    ],
)
def test_an_operation_that_cannot_be_translated_is_named(function, message):
    with pytest.raises(UserError, match=message):
        translate(function, (4,), np.float32)
