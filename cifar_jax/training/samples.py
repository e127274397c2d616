"""What is measured on training images rather than learnt: preprocessing and BatchNorm's means."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from cifar_jax.inference.backend import chunk_size, chunks
from cifar_jax.inference.predict import model_inputs
from cifar_jax.models.layers import batch_statistics
from cifar_jax.parallel import Devices
from cifar_jax.training.setup import Plan, windows_of
from cifar_jax.transforms.preprocess import Preprocess, fit_preprocess

MOST_FITTED_EXAMPLES = 200_000  # over 100 for each feature of a 24x24 ZCA
MOST_SAMPLE_PIXELS = 2**23
STATISTICS_BATCH = 128


def fit_preprocessing(plan: Plan) -> Preprocess:
    """Fit on training images alone. Fine-tuning keeps what the weights are used to."""
    if plan.origin.preprocess is not None:
        return plan.origin.preprocess
    train, windows = plan.data.train, windows_of(plan.config, plan.config.augment.views)

    def batches() -> Iterator[jax.Array]:
        examples = _spread(len(train) * len(windows), MOST_FITTED_EXAMPLES)
        for chunk in chunks(len(examples), chunk_size(train.image_size)):
            index, view = np.divmod(examples[chunk], len(windows))
            yield model_inputs(train.take(index), windows[view], None, plan.task.input_size)

    return fit_preprocess(batches, **plan.config.preprocess)


def sample_inputs(plan: Plan, preprocess: Preprocess) -> np.ndarray:
    """Plain training images as the model gets them, to fit its stem and BatchNorm statistics."""
    train = plan.data.train
    count = min(np.clip(len(train) // 48, 512, 1024), MOST_SAMPLE_PIXELS // train.image_size**2)
    index = _spread(len(train), int(count))
    np.random.default_rng(0).shuffle(index)  # sources are often sorted by class
    return np.asarray(model_inputs(train.take(index), None, preprocess, plan.task.input_size))


def measure_statistics(plan: Plan, variables: dict[str, Any], sample: np.ndarray) -> Any:
    """BatchNorm's statistics over `sample`, under these very weights.

    Running statistics describe the weights of some steps ago, and never describe averaged ones.
    """
    fold_in = _compile_statistics(plan.task.model, plan.devices)
    # Without gradients, a few microbatches' worth fits wherever one does.
    fits = 4 * plan.order.batch_size // plan.microbatches
    size = min(STATISTICS_BATCH, len(sample), max(fits, 8))
    statistics = variables["batch_stats"]
    for seen in range(len(sample) // size):
        rows = plan.devices.split(seen * size + np.arange(size), fill=-1)
        statistics = fold_in((sample[rows], rows >= 0), statistics, variables, np.float32(seen))
    return statistics


@functools.lru_cache(maxsize=8)
def _compile_statistics(model: nn.Module, devices: Devices) -> Callable[..., Any]:
    def fold_in(shard: Any, batch_stats: Any, variables: Any, seen: jax.Array) -> Any:
        """One more batch, in a plain mean over the batches so far."""
        images, mask = shard
        with batch_statistics(mask=mask, momentum=seen / (seen + 1)):
            _, updated = model.apply(
                {**variables, "batch_stats": batch_stats},
                images,
                train=True,
                rngs={"dropout": jax.random.key(0)},
                mutable=["batch_stats"],
            )
        return updated["batch_stats"]

    return devices.map(fold_in)


def _spread(count: int, most: int) -> np.ndarray:
    """All numbers below `count`, or a fixed sample of `most` of them, in order."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
