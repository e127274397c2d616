"""The pmapped step, on simulated devices."""

import runpy

import jax
import numpy as np
import pytest
from datasets import examples, write_npz
from tiny import assert_same_weights, tiny_config

import cifar_jax
from cifar_jax.config import input_size, recipes, resolve
from cifar_jax.parallel import Devices
from cifar_jax.training import setup
from cifar_jax.training.batches import Feed
from cifar_jax.training.step import compile_steps, first_state
from cifar_jax.transforms.preprocess import Preprocess

UNIT = Preprocess(np.zeros(3, "f4"), np.ones(3, "f4"))


def plan_of(model="Plain", **changes):
    config = tiny_config({"augment.pad": 0, "optimizer.name": "nesterov", "train.batch_size": 10})
    texts = {key.replace("__", "."): str(value) for key, value in changes.items()}
    recipes.override(config, {"model.name": f"own_models:{model}", **texts})
    return setup.make_plan(resolve(config), Devices.select(config.devices))


def train(plan, *, steps=3, stack=1, seed=0, alter=lambda batch: batch, loss_scale=None):
    """The state after each dispatch, and the metric sums of all."""
    devices = plan.method.devices
    state = setup.initial_state(plan, np.zeros((1, 8, 8, 3), "f4"), None)
    if loss_scale:
        state = state._replace(loss_scale=np.float32(loss_scale))
    feed = Feed([plan.data.train], devices, parts=plan.parts, kind="streaming")
    index, view = plan.order.epoch(0)
    states, sums = [], 0
    for rows in np.arange(steps).reshape(-1, stack):
        shard = alter(feed.stack(index[rows], view[rows])), np.zeros((len(devices), 2), "i4")
        shared = UNIT, np.int32(seed), np.int32(0), np.full(stack, 0.1, "f4")
        state, more, _ = compile_steps(plan.method, 8)(shard, devices.replicate(state), *shared)
        for leaf in jax.tree.leaves(state):  # pmap does not check that devices agree
            for copy in leaf.addressable_shards:
                np.testing.assert_array_equal(copy.data, leaf)
        states.append(jax.tree.map(np.array, state))
        sums += np.array(more)
    return states, sums


@pytest.mark.parametrize("devices", [2, 3, 4, 8])  # of 8, three get only padding
def test_any_device_count_gives_the_same_weights_and_statistics(devices):
    assert_same_weights(train(plan_of(devices=1)), train(plan_of(devices=devices)), 1e-5)


def test_padded_rows_change_nothing():
    def scramble(batch):
        images = np.where(batch.mask[..., None, None, None], batch.images, 255 - batch.images)
        return batch._replace(images=images, labels=np.where(batch.mask, batch.labels, 3))

    plan = plan_of(devices=4, augment__mixup=1.0)
    states, sums = train(plan, alter=scramble)
    assert sums[0] == 30
    assert_same_weights((states, sums), train(plan))


def test_dropout_masks_differ_by_device_and_step_and_repeat_by_seed():
    def masks(seed):
        states, _ = train(plan_of("MaskRecorder"), seed=seed)
        return np.vstack([state.model_state["batch_stats"]["masks"] for state in states])

    assert len(np.unique(np.vstack([masks(0), masks(1)]), axis=0)) == 12
    assert (masks(0) == masks(0)).all()


def test_a_stack_of_batches_equals_single_steps():
    plan = plan_of(augment__pad=1)
    (stacked,), stacked_sums = train(plan, stack=3)
    singly, sums = train(plan)
    assert_same_weights((stacked, stacked_sums), (singly[-1], sums), 1e-5)


def test_accumulated_parts_give_the_whole_batchs_gradient():
    whole, parts = (plan_of(model__batch_norm=False, train__accumulate=n) for n in (1, 3))
    assert_same_weights(train(whole), train(parts), 1e-5)


def test_the_average_follows_its_formula():
    states, _ = train(plan_of(devices=1, train__ema=0.1))
    average = states[0].params
    for state, decay in zip(states[1:], (1 / 11, 0.1), strict=True):
        average = jax.tree.map(lambda a, p, d=decay: d * a + (1 - d) * p, average, state.params)
    assert_same_weights(states[-1].average, average, 1e-6)


def test_float16_skips_a_step_that_overflows_and_otherwise_follows_float32():
    plan = plan_of(precision="float16")
    (first, second), _ = train(plan, steps=2, loss_scale=2.0**40)
    assert_same_weights(first.params, second.params)
    assert (second.step, second.loss_scale) == (2, 2.0**38)
    halves, singles = train(plan, loss_scale=2.0**10)[0], train(plan_of())[0]
    assert_same_weights(halves[-1].params, singles[-1].params, 5e-3)


def all_recipes():
    for name, path in recipes.list_recipes().items():
        variants = runpy.run_path(str(path)).get("VARIANTS", [None])
        yield from (name if n == 0 else f"{name}:{variant}" for n, variant in enumerate(variants))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "data.npz"
    write_npz(path, examples(60))
    return str(path)


def recipe_plan(recipe, source):
    config = cifar_jax.get_config(recipe)
    config.data.source = source
    config.precision = "bfloat16"
    config.train.batch_size = 7
    return setup.make_plan(resolve(config), Devices.select(2))


@pytest.mark.parametrize("recipe", [name for name in all_recipes() if ":" in name])
def test_every_variant_is_a_sound_plan(recipe, source):
    assert recipe_plan(recipe, source).parameters > 10_000


@pytest.mark.parametrize("recipe", recipes.list_recipes())
def test_every_recipes_step_lowers_for_cuda_and_tpu(recipe, source):
    plan = recipe_plan(recipe, source)
    size = input_size(plan.config)
    variables = setup.variable_shapes(plan.method.model, size)
    state = jax.eval_shape(lambda v: first_state(plan.method, v), variables)
    feed = Feed([plan.data.train], plan.method.devices, parts=1, kind="streaming")
    index = np.arange(14).reshape(2, 7)
    preprocess = UNIT.replace(
        yuv=plan.config.preprocess.yuv, contrast=plan.config.preprocess.contrast
    )
    if plan.config.preprocess.zca:
        preprocess = preprocess.replace(whitening=np.eye(size * size * 3, dtype="f4"))
    shard = feed.stack(index, 0 * index), np.zeros((2, 2), "i4")
    exported = jax.export.export(
        jax.jit(compile_steps(plan.method, size)), platforms=["cuda", "tpu"]
    )(shard, state, preprocess, np.int32(0), np.int32(0), np.ones(2, "f4"))
    assert exported.nr_devices == 2
    assert "stablehlo.convolution" in exported.mlir_module()


def test_resizing_is_refused_for_a_model_of_one_input_size():
    with pytest.raises(cifar_jax.UserError, match="one input size"):
        plan_of(train__resize="0.5,1")
