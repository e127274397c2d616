"""The fast convolution and dense layers against XLA's own, under every transformation."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cifar_jax.models import prepared
from cifar_jax.models.layers import Conv, Dense, convolve, plain_xla

# Height, width, channels, features, window, stride, and padding.
SHAPES = {
    "four by four tiles": (8, 7, 16, 24, 3, 1, "SAME"),
    "small tiles, uneven padding": (7, 4, 24, 16, 3, 1, ((1, 0), (0, 0))),
    "five by five": (5, 6, 16, 16, 5, 1, ((3, 3), (2, 2))),
    "three channels": (9, 10, 3, 16, 3, 1, "SAME"),
    "strided": (15, 12, 3, 24, 8, 2, "VALID"),
    "strided pointwise": (9, 8, 48, 40, 1, 2, "SAME"),
    "pointwise": (5, 6, 48, 40, 1, 1, "SAME"),
}
TOLERANCE = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 2e-2}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=3e-6):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == wanted.shape
        assert np.linalg.norm(np.float32(got) - wanted) <= tolerance * np.linalg.norm(wanted)


def reference(x, w, strides=(1, 1), padding="SAME"):
    return lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def check_against_xla(name, dtype):
    height, width, channels, features, window, stride, padding = SHAPES[name]
    x = normal(3, height, width, channels).astype(jnp.dtype(dtype))
    w = normal(window, window, channels, features)
    geometry = (stride, stride), padding

    def value_and_gradients(function, x):
        y, pull_back = jax.vjp(lambda x, w: function(x, w, *geometry), x, jnp.asarray(w))
        return y, *pull_back(normal(*y.shape).astype(y.dtype))

    assert "@Forward_" in jax.jit(lambda x, w: convolve(x, w, *geometry)).lower(x, w).as_text()
    actual = jax.jit(lambda x: value_and_gradients(convolve, x))(x)
    expected = jax.jit(lambda x: value_and_gradients(reference, x))(x.astype(np.float32))
    assert [part.dtype for part in actual] == [dtype, dtype, "float32"]
    assert_close(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("name", SHAPES)
def test_value_and_gradients_match_xla(name):
    check_against_xla(name, "float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["four by four tiles", "strided"])
def test_half_precision_is_close(name, dtype):
    check_against_xla(name, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["small tiles, uneven padding", "strided", "pointwise"])
def test_prepared_kernels_give_the_same_result(name, dtype):
    height, width, channels, features, window, stride, padding = SHAPES[name]

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, *, train):
            x = Conv(features, (window, window), stride, padding, dtype=dtype)(x)
            return Dense(70, dtype=dtype)(x.reshape(len(x), -1))

    net, x = Net(), normal(3, height, width, channels)
    variables = jax.jit(net.init, static_argnames="train")(jax.random.key(0), x, train=False)
    expected = jax.jit(net.apply, static_argnames="train")(variables, x, train=False)
    kernels = prepared.prepare_kernels(net, variables, x[:1])
    unusable = jax.tree.map(lambda leaf: leaf * (np.nan if leaf.ndim > 1 else 1), variables)
    predict = jax.jit(lambda variables, x: net.apply(variables, x, train=False))

    for count in (1, 3):
        actual = predict({**kernels, **unusable}, x[:count])
        assert actual.dtype == dtype
        np.testing.assert_array_equal(actual, expected[:count])


def test_a_layer_whose_kernel_was_not_prepared_still_runs():
    layer, x, w = Conv(16, (3, 3), use_bias=False), normal(2, 8, 8, 16), normal(3, 3, 16, 16)
    variables = {"params": {"kernel": w}, prepared.COLLECTION: {}}  # as after `plain_xla`
    assert_close(layer.apply(variables, x), reference(x, w))


def loss(function, w, x):
    return jnp.square(function(x, w)).mean()


def hessian_times_vector(f, w, x):
    gradient = jax.grad(lambda w, x: loss(f, w, x), (0, 1))
    return jax.jvp(gradient, (w, x), (normal(*w.shape, seed=1), normal(*x.shape, seed=1)))[1]


def gradient_of_gradient(f, w, x):
    return jax.grad(lambda w: jnp.square(jax.grad(loss, 2)(f, w, x)).sum())(w)


def per_example_gradients(f, w, x):
    return jax.vmap(lambda image: jax.grad(loss, 1)(f, w, image[None]))(x)


def gradient_through_vmap(f, w, x):
    kernels = jnp.stack([w, w[::-1]], axis=2)
    return jax.grad(lambda w: jax.vmap(lambda w: loss(f, w, x), 2)(w).sum())(kernels)


def gradient_through_scan(f, w, x):
    def total(w):
        return lax.scan(lambda sum_, image: (sum_ + loss(f, w, image[None]), None), 0.0, x)[0]

    return jax.grad(total)(w)


def gradient_over_devices(f, w, x):
    step = jax.pmap(lambda x: lax.pmean(jax.grad(loss, 1)(f, w, x), "devices"), "devices")
    return step(x[:, None])


def gradient_through_shard_map(f, w, x):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        lambda w, x: lax.pmean(loss(f, w, x), "batch"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("batch")),
        out_specs=jax.P(),
    )
    return jax.grad(mapped)(w, x)


@pytest.mark.parametrize(
    "transform",
    [
        hessian_times_vector,
        gradient_of_gradient,
        per_example_gradients,
        gradient_through_vmap,
        gradient_through_scan,
        gradient_over_devices,
        gradient_through_shard_map,
    ],
)
def test_transformations_match_xla(transform):
    x, w = normal(2, 4, 5, 16), normal(3, 3, 16, 16)
    run = transform if transform is gradient_over_devices else jax.jit(transform, static_argnums=0)
    assert_close(run(convolve, w, x), run(reference, w, x), 1e-5)


def test_an_image_scores_the_same_alone_and_eagerly():
    x, w = normal(5, 8, 8, 16), normal(3, 3, 16, 16)
    x[1:] *= 1e6
    with jax.disable_jit():
        alone = convolve(x[:1], w)
    assert_close(jax.jit(convolve)(x, w)[:1], alone, 1e-6)


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_bfloat16_hides_no_overflow(bad):
    x = normal(2, 4, 4, 16).astype(jnp.bfloat16)
    x[0, 1, 1, 0] = bad
    y = np.float32(jax.jit(convolve)(x, normal(3, 3, 16, 16)))
    assert not np.isfinite(y[0, :3, :3]).any()
    assert np.isfinite(y[1]).all()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_xla_convolutions(platform):
    step = jax.jit(jax.grad(lambda w, x: loss(convolve, w, x), (0, 1)))
    arguments = normal(3, 3, 16, 16), normal(2, 8, 8, 16).astype(jnp.bfloat16)
    text = jax.export.export(step, platforms=[platform])(*arguments).mlir_module()
    assert text.count("stablehlo.convolution") == 3
    assert "stablehlo.gather" not in text


def test_plain_xla_is_obeyed_by_a_function_already_traced():
    function, arguments = jax.jit(convolve), (normal(2, 8, 8, 16), normal(3, 3, 16, 16))
    assert "stablehlo.convolution" not in function.lower(*arguments).as_text()
    with plain_xla():
        assert "stablehlo.convolution" in function.lower(*arguments).as_text()


def test_a_free_batch_size_exports():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 16"), np.float32)
    w = normal(3, 3, 16, 16)
    exported = jax.export.export(jax.jit(convolve))(x, w)
    assert_close(exported.call(normal(3, 8, 8, 16), w), reference(normal(3, 8, 8, 16), w))


@pytest.mark.parametrize(
    ("ours", "options", "shape"),
    [
        (Conv, {"kernel_size": (3, 3), "padding": "REFLECT"}, (6, 6, 16)),
        (Conv, {"kernel_size": (3, 3), "kernel_dilation": 2}, (2, 6, 6, 16)),
        (Conv, {"kernel_size": (3, 3), "feature_group_count": 4}, (2, 6, 6, 16)),
        (Conv, {"kernel_size": (7, 7), "feature_group_count": 16}, (2, 8, 8, 16)),
        (Conv, {"kernel_size": 3}, (2, 6, 16)),
        (Dense, {}, (5,)),
        (Dense, {}, (3, 2048, 5)),
    ],
)
def test_layers_are_drop_in(ours, options, shape):
    x = normal(*shape)
    theirs = getattr(nn, ours.__name__)(16, **options)
    shapes = jax.eval_shape(theirs.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape), shapes)

    def run(layer):
        return jax.jit(jax.value_and_grad(lambda v: jnp.square(layer.apply(v, x)).sum()))(variables)

    assert_close(run(ours(16, **options)), run(theirs), 1e-5)
    half = ours(16, dtype=jnp.bfloat16, **options)
    assert jax.eval_shape(half.apply, variables, x).dtype == jnp.bfloat16


def test_a_bfloat16_product_may_be_transposed():
    layer, x, w = Dense(48, use_bias=False, dtype=jnp.bfloat16), normal(64, 32), normal(32, 48)

    def transposed_gradient(w):
        return jax.grad(lambda w: layer.apply({"params": {"kernel": w}}, x).T[::2].sum())(w).T

    assert_close(jax.jit(transposed_gradient)(w)[::2], np.tile(x.sum(0), (24, 1)), 1e-2)


def test_a_program_exported_for_cpus_holds_no_kernel():
    x, w = normal(2, 8, 8, 16), normal(3, 3, 16, 16)
    exported = jax.export.export(jax.jit(convolve), platforms=["cpu"])(x, w)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(x, w), reference(x, w))
