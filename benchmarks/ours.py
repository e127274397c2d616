"""This project's side: a recipe's own plan, feed, step and classifier."""

import dataclasses
import gc
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.timing import Work
from cifar_jax.config import assign, input_size, recipes, resolve
from cifar_jax.inference.classifier import Classifier
from cifar_jax.inference.run import Run
from cifar_jax.parallel import Devices
from cifar_jax.training import setup
from cifar_jax.training.batches import Feed
from cifar_jax.training.loop import steps_per_dispatch
from cifar_jax.training.step import compile_steps
from cifar_jax.transforms.views import ViewSet, view_set

# Steps cost the same at any rate, and at this one no net diverges while it is timed.
RATE = 1e-4
FITTED_IMAGES = 64  # likewise, preprocessing costs the same however well it is fitted


def one_device() -> Devices:
    """PyTorch's side uses one device, so ours does. This also tunes the allocator for both."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the two share the card
    return Devices.select(1)


def suited(recipe: str) -> str:
    """`fast94` stands for the variant that suits this machine."""
    variant = "cpu" if one_device().platform == "cpu" else "gpu"
    return f"fast94:{variant}" if recipe == "fast94" else recipe


class Training:
    """A recipe at its first step, with `changes` to its settings under dotted keys."""

    def __init__(self, recipe: str, changes: Mapping[str, Any]) -> None:
        config = recipes.get_config(suited(recipe))
        for key, value in changes.items():
            assign(config, key, value)
        self.config, self.devices = resolve(config), one_device()
        self.plan = plan = setup.make_plan(self.config, self.devices)
        assert plan.data.train is not None
        self.images = plan.data.train
        self.batch_size = plan.order.batch_size
        self.stack = steps_per_dispatch(self.devices, self.batch_size)

        few = dataclasses.replace(plan.data, train=self.images.subset(np.arange(FITTED_IMAGES)))
        self.preprocess = setup.fit_preprocessing(dataclasses.replace(plan, data=few), None)
        sample = setup.sample_inputs(plan, self.preprocess)
        self.state = self.devices.replicate(setup.initial_state(plan, sample, None))
        self.replicated_preprocess = self.devices.replicate(self.preprocess)
        self._order = plan.order.epoch(0)
        self._step = 0

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.state.params))

    @property
    def precision(self) -> str:
        return np.dtype(self.plan.method.model.dtype).name

    def steps_by_size(self) -> Counter[int]:
        """How many of the whole run's steps take inputs of each side."""
        sizes, total = self.plan.sizes, self.plan.total_steps
        return Counter(sizes[step * len(sizes) // total] for step in range(total))

    def feed(self, kind: str | None = None) -> Feed:
        kind = kind or self.config.train.feed
        return Feed([self.images], self.devices, parts=self.plan.parts, kind=kind)

    def next_batches(self, feed: Feed) -> Any:
        index, view = self._order
        rows = (self._step + np.arange(self.stack)) % len(index)
        self._step += self.stack
        return feed.stack(index[rows], view[rows])

    def dispatches(self, feed: Feed, size: int | None = None) -> Work:
        """Each repeat is `stack` steps, as the loop dispatches them, on inputs of side `size`."""
        steps = compile_steps(self.plan.method, size or input_size(self.config))
        votes, rates = np.zeros((1, 2), np.int32), np.full(self.stack, RATE, np.float32)

        def work(times: int) -> None:
            for _ in range(times):
                self.state, sums, _ = steps(
                    (self.next_batches(feed), votes),
                    self.state,
                    self.replicated_preprocess,
                    np.int32(0),
                    np.int32(0),
                    rates,
                )
            jax.block_until_ready(self.state)
            if not np.isfinite(sums).all():
                raise FloatingPointError(f"{self.config.recipe} diverged while it was timed.")

        return work

    def variables(self) -> dict[str, Any]:
        """A copy: steps reuse the state's memory."""
        return jax.tree.map(np.array, {"params": self.state.params, **self.state.model_state})

    def views(self, name: str) -> ViewSet:
        return view_set(name, image_size=self.images.image_size, crop=self.config.augment.crop)

    def run(self, views: str = "plain") -> Run:
        """What `cifar_jax.load` would give, with every image seen through all of `views`."""
        config = resolve(self.config)
        config.predict.views, config.predict.confident = views, 1.0
        names, model = self.plan.data.class_names, self.plan.method.model
        member = Classifier(config, names, model, self.variables(), self.preprocess, self.devices)
        return Run((), (), (member,))


def free_memory() -> None:
    compile_steps.cache_clear()
    jax.clear_caches()
    gc.collect()
