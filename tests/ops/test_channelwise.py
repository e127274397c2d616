"""Fused passes over maps against the same functions in plain XLA."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from cifar_jax.models.layers import BatchNorm, channelwise, plain_xla
from cifar_jax.ops.machine import VARIABLE, runnable

pytestmark = pytest.mark.skipif(not runnable(), reason="this CPU runs no kernels")

SHAPE = (2, 5, 7, 37)
FUNCTIONS = {
    "bias": lambda x, b: x + b,
    "relu": lambda x, b: nn.relu(x + b),
    "prelu": lambda x, b: jnp.where(x >= 0, x, x * b),
    "silu": lambda x, b: nn.silu(x * b),
    "gelu": lambda x, b: nn.gelu(x + b),
    "exact gelu": lambda x, b: nn.gelu(x + b, approximate=False) + jax.lax.erf(x),
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_as_plain(function, *arguments, tolerance=1e-5):
    with plain_xla():
        expected = jax.jit(function)(*arguments)
    actual = jax.jit(function)(*arguments)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        wanted = np.float32(wanted)
        assert_allclose(np.float32(got), wanted, rtol=tolerance, atol=tolerance * wanted.std())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_derivatives(name):
    def derivatives(x, b):
        def function(x, b):
            return channelwise(FUNCTIONS[name], x, b)

        y, pull_back = jax.vjp(function, x, b)
        tangents = normal(*SHAPE, seed=1), normal(37, seed=1)
        return y, pull_back(normal(*SHAPE, seed=2)), jax.jvp(function, (x, b), tangents)[1]

    arguments = 3 * normal(*SHAPE), normal(37)
    mapped = jax.pmap(derivatives).lower(*(argument[None] for argument in arguments))
    assert mapped.as_text().count("@Channelwise_") >= 3
    assert_as_plain(derivatives, *arguments, tolerance=3e-5)


@pytest.mark.parametrize("machine", runnable())
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
def test_batch_norm_with_a_shortcut_and_an_activation(machine, dtype, tolerance, monkeypatch):
    monkeypatch.setenv(VARIABLE, machine)
    layer = BatchNorm(use_running_average=False, dtype=dtype)
    x, shortcut = (normal(9, 16, 16, 37, seed=i).astype(jnp.dtype(dtype)) for i in (0, 1))
    variables = jax.tree.map(
        lambda a: normal(*a.shape), jax.eval_shape(layer.init, jax.random.key(0), x)
    )

    def loss(variables, x, shortcut):
        options = {"shortcut": shortcut, "activation": nn.silu, "mutable": "batch_stats"}
        y, state = layer.apply(variables, x, **options)
        return (y * normal(*y.shape, seed=2)).sum(), (y, state)

    assert_as_plain(
        jax.grad(loss, (0, 1, 2), has_aux=True), variables, x, shortcut, tolerance=tolerance
    )


def test_second_derivatives_and_vmap():
    def loss(b, x):
        return jnp.square(channelwise(FUNCTIONS["silu"], x, b)).mean()

    def curvatures(b, xs):
        second = jax.grad(lambda b, x: jnp.square(jax.grad(loss)(b, x)).sum())
        return second(b, xs[0]), jax.vmap(second, (None, 0))(b, xs)

    assert_as_plain(curvatures, normal(37), normal(2, *SHAPE))


def test_extremes_and_nan_pass_through():
    x = np.resize(np.float32([np.nan, np.inf, -1e30, -200, -88, 0, 88, 200, 1e30]), SHAPE)
    for function in (nn.relu, nn.sigmoid, nn.silu, jnp.tanh, jax.lax.erf):
        assert_allclose(channelwise(function, x), function(x), rtol=1e-6, atol=2e-6)


def test_other_operations_and_captured_values_are_left_to_xla():
    def gradients(x, factor):
        functions = jnp.sin, lambda x: x * factor
        return [jax.grad(lambda x, f=f: channelwise(f, x).sum())(x) for f in functions]

    sine, scaled = jax.jit(gradients)(normal(*SHAPE), 3.0)
    assert_allclose(sine, np.cos(normal(*SHAPE)), atol=1e-6)
    assert_allclose(scaled, 3)
