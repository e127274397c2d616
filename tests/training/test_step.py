"""The pmapped step, on simulated devices."""

import jax
import numpy as np
import pytest
from datasets import examples, write_npz
from tiny import all_recipes, assert_same_weights, tiny_config

import cifar_jax
from cifar_jax import models
from cifar_jax.config import overrides, resolve
from cifar_jax.parallel import Devices
from cifar_jax.training import state_io
from cifar_jax.training.data import divide, read_data
from cifar_jax.training.dispatch import Dispatcher, Requests, compile_steps
from cifar_jax.training.loop import first_net
from cifar_jax.training.origin import Origin
from cifar_jax.training.parts import find_parts
from cifar_jax.training.setup import make_plan
from cifar_jax.training.step import first_state
from cifar_jax.transforms.preprocess import Preprocess

UNIT = Preprocess(np.zeros(3, "f4"), np.ones(3, "f4"))


def planned(config, architecture=None):
    config = resolve(config)
    data, origin = divide(read_data(config), config), Origin(None, (), UNIT, architecture)
    return make_plan(config, data, origin, find_parts(config), Devices.select(config.devices))


def plan_of(model="Plain", **changes):
    config = tiny_config({"augment.pad": 0, "optimizer.name": "nesterov", "train.batch_size": 10})
    texts = {key.replace("__", "."): str(value) for key, value in changes.items()}
    overrides.override(config, {"model.name": f"own_models:{model}", **texts})
    return planned(config)


def train(plan, *, steps=3, stack=1, alter=lambda batch: batch, loss_scale=None):
    """The state after each dispatch, and the metric sums of all."""
    state = state_io.start(plan, first_net(plan).variables)
    if loss_scale:
        state = state._replace(loss_scale=np.float32(loss_scale))
    dispatcher = Dispatcher(plan, UNIT)
    read = dispatcher.feed.stack
    dispatcher.feed.stack = lambda *rows: alter(read(*rows))
    index, view = plan.order.epoch(0)
    states, sums = [], 0
    for rows in np.arange(steps).reshape(-1, stack):
        state, more, _ = dispatcher.send(state, 8, 0, index[rows], view[rows], np.full(stack, 0.1))
        for leaf in jax.tree.leaves(state):  # pmap does not check that devices agree
            for copy in leaf.addressable_shards:
                np.testing.assert_array_equal(copy.data, leaf)
        states.append(jax.tree.map(np.array, state))
        sums += np.array(more.sums)
    return states, sums


@pytest.mark.parametrize("devices", [2, 3, 4, 8])  # of 8, three get only padding
def test_any_device_count_gives_the_same_weights_and_statistics(devices):
    assert_same_weights(train(plan_of(devices=1)), train(plan_of(devices=devices)), 1e-5)


def test_padded_rows_change_nothing():
    def scramble(batch):
        real = batch.weights > 0
        images = np.where(real[..., None, None, None], batch.images, 255 - batch.images)
        return batch._replace(images=images, labels=np.where(real, batch.labels, 3))

    plan = plan_of(devices=4, augment__mixup=1.0)
    states, sums = train(plan, alter=scramble)
    assert sums[0] == 30
    assert_same_weights((states, sums), train(plan))


def test_dropout_masks_differ_by_device_and_step_and_repeat_by_seed():
    def masks(seed):
        states, _ = train(plan_of("MaskRecorder", seed=seed))
        return np.vstack([state.model_state["batch_stats"]["masks"] for state in states])

    assert len(np.unique(np.vstack([masks(0), masks(1)]), axis=0)) == 12
    assert (masks(0) == masks(0)).all()


def test_a_stack_of_batches_equals_single_steps():
    plan = plan_of(augment__pad=1)
    (stacked,), stacked_sums = train(plan, stack=3)
    singly, sums = train(plan)
    assert_same_weights((stacked, stacked_sums), (singly[-1], sums), 1e-5)


def test_microbatches_give_the_whole_batchs_gradient():
    whole, parts = (plan_of(model__batch_norm=False, train__accumulate=n) for n in (1, 3))
    assert_same_weights(train(whole), train(parts), 1e-5)


def test_the_average_follows_its_formula():
    states, _ = train(plan_of(devices=1, train__ema=0.1))
    average = states[0].params
    for state, decay in zip(states[1:], (1 / 11, 0.1), strict=True):
        average = jax.tree.map(lambda a, p, d=decay: d * a + (1 - d) * p, average, state.params)
    assert_same_weights(states[-1].ema, average, 1e-6)


def test_float16_skips_a_step_that_overflows_and_otherwise_follows_float32():
    plan = plan_of(precision="float16")
    (first, second), _ = train(plan, steps=2, loss_scale=2.0**40)
    assert_same_weights(first.params, second.params)
    assert (second.step, second.loss_scale) == (2, 2.0**38)
    halves, singles = train(plan, loss_scale=2.0**10)[0], train(plan_of())[0]
    assert_same_weights(halves[-1].params, singles[-1].params, 5e-3)


def test_frozen_parameters_and_statistics_stay_as_they_were():
    plan = plan_of(
        optimizer__frozen="backbone", optimizer__weight_decay=0.1, train__freeze_statistics=True
    )
    before, after = first_net(plan).variables, train(plan)[0][-1]
    assert_same_weights(before["batch_stats"], after.model_state["batch_stats"])
    moved = jax.tree.map(lambda a, b: bool((a != b).any()), before["params"], after.params)
    assert [name for name, own in moved.items() if any(own.values())] == ["Dense_1"]


def test_label_smoothing_and_class_weights_shape_the_gradient():
    weights = np.arange(10.0)
    plan = plan_of(
        model__batch_norm=False,
        optimizer__name="sgd",
        loss__label_smoothing=0.2,
        loss__class_weights=tuple(weights.tolist()),
    )
    variables, rows = first_net(plan).variables, plan.order.epoch(0)[0][0]
    images, labels = plan.data.train.take(rows) / 255, plan.data.train.labels[rows]
    errors = jax.nn.softmax(plan.model.apply(variables, images, train=False))
    errors -= 0.8 * np.eye(10)[labels] + 0.02
    each = weights[labels] / weights[plan.data.train.labels].mean()
    (state,), _ = train(plan, steps=1)
    expected = -0.1 * (each[:, None] * errors).mean(0)
    np.testing.assert_allclose(state.params["Dense_1"]["bias"], expected, atol=1e-6)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "data.npz"
    write_npz(path, examples(60))
    return str(path)


def recipe_plan(recipe, source, **changes):
    config = cifar_jax.get_config(recipe)
    changes |= {"data.source": source, "precision": "bfloat16", "devices": 2}
    config.update_from_flattened_dict({"train.batch_size": 7, "train.epochs": 1, **changes})
    tiny_vit = {"name": "vit", "depth": 2, "token_size": 12, "hidden": 8}
    return planned(config, tiny_vit if models.is_pretrained(config.model.name) else None)


@pytest.mark.parametrize("recipe", [name for name in all_recipes() if ":" in name])
def test_every_variant_is_a_sound_plan(recipe, source):
    assert recipe_plan(recipe, source).parameters > 1_000


@pytest.mark.parametrize("recipe", [name for name in all_recipes() if ":" not in name])
def test_every_recipes_step_lowers_for_cuda_and_tpu(recipe, source):
    plan = recipe_plan(recipe, source)
    state = jax.eval_shape(lambda variables: first_state(plan.task, variables), plan.shapes)
    settings = plan.config.preprocess
    preprocess = UNIT.replace(yuv=settings.yuv, contrast=settings.contrast)
    if settings.zca:
        preprocess = preprocess.replace(whitening=np.eye(plan.task.input_size**2 * 3, dtype="f4"))
    dispatcher, index = Dispatcher(plan, preprocess), np.arange(14).reshape(2, 7)
    shard = (
        jax.device_get(dispatcher.feed.stack(index, 0 * index)),
        Requests(*np.zeros((2, 2), "i4")),
    )
    context = jax.device_get(dispatcher.context._replace(epoch=np.int32(0)))
    steps = jax.jit(compile_steps(plan.task, plan.devices))
    exported = jax.export.export(steps, platforms=["cuda", "tpu"])(
        shard, state, context, np.ones(2, "f4")
    )
    assert exported.nr_devices == 2
    assert "stablehlo.convolution" in exported.mlir_module() or plan.origin.architecture


def test_large_pictures_are_cut_into_microbatches_unless_the_user_says(source):
    def microbatches(size, **changes):
        changes |= {"data.image_size": size, "train.batch_size": 48}
        return recipe_plan("photos:scratch", source, **changes).microbatches

    assert microbatches(64) == 1 < microbatches(256) < microbatches(512)
    assert microbatches(256, **{"train.accumulate": 1}) == 1


def test_resizing_is_refused_for_a_model_of_one_input_size():
    with pytest.raises(cifar_jax.UserError, match="one input size"):
        plan_of(train__resize="0.5,1")
