"""One trained net with its preprocessing: raw pixels in, probabilities or features out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from cifar_jax import metrics, parallel
from cifar_jax.config import input_size
from cifar_jax.data import Split
from cifar_jax.errors import UserError
from cifar_jax.models import create_model, list_models, prepared
from cifar_jax.models.head import logits_and_features
from cifar_jax.parallel import Devices
from cifar_jax.transforms.preprocess import Preprocess
from cifar_jax.transforms.views import ViewSet, take_windows, view_set

# A device's batch, in pixels: on a CPU what its caches hold, elsewhere what keeps it busy.
BATCH_PIXELS = {"cpu": 3 * 2**16}
ACCELERATOR_BATCH_PIXELS = 2**19
CHUNK_PIXELS = 2**22

_view_set = functools.cache(view_set)


def build_model(config: ConfigDict, num_classes: int, dtype: Any) -> nn.Module:
    options = config.model.to_dict()
    for fixed in {"num_classes", "dtype", "axis_name"} & set(options):
        raise UserError(f"model.{fixed} follows from the data, precision and devices. Remove it.")
    return create_model(options.pop("name"), num_classes=num_classes, dtype=dtype, **options)


def chunk_size(image_size: int) -> int:
    """How many images to hold in memory at once: a power of two, like the batches."""
    return _power_of_two_below(CHUNK_PIXELS // image_size**2)


def chunks(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    config: ConfigDict
    class_names: tuple[str, ...]
    model: nn.Module
    variables: dict[str, Any]
    fitted: Preprocess
    devices: Devices

    @functools.cached_property
    def image_size(self) -> int:
        return self.config.data.image_size

    @functools.cached_property
    def input_size(self) -> int:
        return input_size(self.config)

    def preprocess(self, pixels: Any) -> jax.Array:
        """uint8 [N, S, S, 3] to the model's input: the plain view, preprocessed."""
        return view_inputs(pixels, self._views("plain").windows[0], self.fitted, self.input_size)

    def features(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 [N, S, S, 3] to the float32 [N, F] vectors that enter the head."""
        return self._apply(pixels, self._views("plain").windows, features=True)[0]

    def view_probabilities(
        self, pixels: np.ndarray, views: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """uint8 [N, S, S, 3] to each view's probabilities [V, N, C], and the views' weights [V]."""
        windows, weights = self._views(views or self.config.predict.views)
        confident = self.config.predict.confident
        if confident == 1 or len(windows) == 1:
            return self._apply(pixels, windows), weights
        # Further views seldom change a confident answer, so only doubtful images pay for them.
        plain_window = self._views("plain").windows
        plain = self._apply(pixels, plain_window)
        probabilities = plain.repeat(len(windows), axis=0)
        doubtful = np.flatnonzero(plain[0].max(-1) < confident)
        others = np.flatnonzero((windows != plain_window).any(-1))
        if len(doubtful):
            more = self._apply(pixels[doubtful], windows[others], count=len(pixels))
            probabilities[np.ix_(others, doubtful)] = more
        return probabilities, weights

    def score(self, split: Split, *, views: str | None = None) -> dict[str, float]:
        """Loss and accuracies. Every host must call this: each scores a share of the images."""
        share = np.array_split(np.arange(len(split)), parallel.host_count())[parallel.host_index()]
        sums = np.zeros(4)
        for chunk in chunks(len(share), chunk_size(self.image_size)):
            rows = share[chunk]
            answers = [self.view_probabilities(split.take(rows), views)]
            probabilities = combine(answers, self.config.predict.combine)
            sums += metrics.prediction_sums(probabilities, split.labels[rows])
        return metrics.means(parallel.sum_over_hosts(sums))

    def _views(self, name: str) -> ViewSet:
        return _view_set(name, image_size=self.image_size, crop=self.config.augment.crop)

    @functools.cached_property
    def _replicated(self) -> Any:
        variables = self.variables
        # A user's model may hold our layers inside a scan, which knows of no further collection.
        if self.devices.platform == "cpu" and self.config.model.name in list_models():
            blank = np.zeros((1, self.input_size, self.input_size, 3), np.float32)
            variables = {**variables, **prepared.prepare_kernels(self.model, variables, blank)}
        return self.devices.replicate((variables, self.fitted))

    def _apply(
        self, pixels: np.ndarray, windows: np.ndarray, *, features: bool = False, count: int = 0
    ) -> np.ndarray:
        """[V, N, ...]. A device's batch is a power of two, so that few programs compile."""
        devices = self.devices.local
        budget = BATCH_PIXELS.get(devices.platform, ACCELERATOR_BATCH_PIXELS)
        rows = _power_of_two_below(max(budget // self.input_size**2, 8))
        while rows > 1 and rows // 2 * len(devices) >= (count or len(pixels)):
            rows //= 2
        forward = _compile_forward(self.model, self.input_size, features, devices)

        batch = rows * len(devices)
        outputs = []
        for start in range(0, max(len(pixels), 1), batch):
            shards = np.zeros((len(devices), rows, *pixels.shape[1:]), np.uint8)
            real = pixels[start : start + batch]
            shards.reshape(batch, *pixels.shape[1:])[: len(real)] = real
            outputs.append([forward(shards, self._replicated, window) for window in windows])
        # [batches, V, devices, rows, F] to [V, N, F], without the padding
        stacked = np.array(jax.device_get(outputs)).swapaxes(0, 1)
        return stacked.reshape(len(windows), -1, stacked.shape[-1])[:, : len(pixels)]


def combine(answers: list[tuple[np.ndarray, np.ndarray]], rule: str) -> np.ndarray:
    """Several nets' `view_probabilities` to float32 [N, C] that sums to 1."""
    if rule == "median":  # one median over all views of all nets
        merged = np.median(np.concatenate([views for views, _ in answers]), axis=0)
        merged += np.finfo(np.float32).tiny  # certain views that all disagree leave only zeros
    else:
        merged = np.sum(
            [np.einsum("v,vnc->nc", weights, views) for views, weights in answers], axis=0
        )
    return (merged / merged.sum(-1, keepdims=True)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=3)
def view_inputs(pixels: Any, windows: Any, fitted: Preprocess | None, size: int) -> jax.Array:
    """uint8 [N, S, S, 3] seen through one window [4] or each its own [N, 4], then preprocessed."""
    images = take_windows(pixels / 255, windows, size=size)
    return images if fitted is None else fitted(images)


@functools.lru_cache(maxsize=32)
def _compile_forward(
    model: nn.Module, size: int, features: bool, devices: Devices
) -> Callable[..., Any]:
    def forward(pixels: jax.Array, net: Any, window: jax.Array) -> jax.Array:
        variables, fitted = net
        inputs = view_inputs(pixels, window, fitted, size)
        with prepared.prepared_kernels():
            if features:
                return logits_and_features(model, variables, inputs)[1]
            logits = model.apply(variables, inputs, train=False)
        return jax.nn.softmax(jax.numpy.asarray(logits, np.float32))

    if len(devices) == 1:  # pmap takes 0.1 ms longer to dispatch, which a single image would feel
        return jax.jit(lambda shards, net, window: forward(shards[0], net, window)[None])
    return devices.map(forward, split_output=True)


def _power_of_two_below(number: int) -> int:
    return 1 << (number.bit_length() - 1)
