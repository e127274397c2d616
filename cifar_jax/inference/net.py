"""The JAX backend: one trained net with its preprocessing, run in batches on its devices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from cifar_jax import metrics, parallel
from cifar_jax.data import Decoding, Split
from cifar_jax.errors import UserError
from cifar_jax.inference import predict
from cifar_jax.inference.backend import chunk_size, chunks, plain, power_of_two_below
from cifar_jax.inference.ensemble import Views
from cifar_jax.models import create_model, prepared
from cifar_jax.models.head import declares_head, logits_and_features
from cifar_jax.parallel import Devices
from cifar_jax.transforms.preprocess import Preprocess

# A device's batch, in pixels: on a CPU what its caches hold, elsewhere what keeps it busy.
CPU_BATCH_PIXELS = 3 * 2**16
MOST_BATCH_PIXELS = 2**19
LEAST_BATCH = 8  # pays for reading the weights; only the bound on memory comes before it


def build_model(
    config: ConfigDict, num_classes: int, dtype: Any, architecture: Mapping[str, Any] | None = None
) -> nn.Module:
    """`architecture` is what a pretrained model's run keeps, so that it needs no hub."""
    options = config.model.to_dict()
    for fixed in {"num_classes", "dtype", "axis_name", "architecture"} & set(options):
        raise UserError(f"model.{fixed} follows from the data, precision and devices. Remove it.")
    return create_model(
        options.pop("name"),
        num_classes=num_classes,
        dtype=dtype,
        architecture=architecture,
        **options,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Net:
    """Every method takes uint8 pixels [N, S, S, 3], decoded by `decoding`."""

    model: nn.Module
    variables: dict[str, Any]
    preprocess: Preprocess
    class_names: tuple[str, ...]
    decoding: Decoding
    input_size: int
    devices: Devices
    temperature: float = 1.0

    @property
    def image_size(self) -> int:
        return self.decoding.image_size

    def inputs(self, pixels: Any) -> jax.Array:
        """What the model takes: the centre crop, preprocessed. It can be traced."""
        return predict.model_inputs(pixels, None, self.preprocess, self.input_size)

    def predict(self, pixels: Any) -> jax.Array:
        """The centre crop's probabilities [N, C]. It can be traced, and so exported."""
        return predict.probabilities(
            self.model,
            self.variables,
            pixels,
            preprocess=self.preprocess,
            input_size=self.input_size,
            temperature=self.temperature,
        )

    def probabilities(self, pixels: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """float32 [V, N, C], through each of `windows` [V, 4]."""
        return self._in_batches(_probabilities, pixels, windows)

    def features(self, pixels: np.ndarray, window: np.ndarray | None = None) -> np.ndarray:
        """The float32 [N, F] vectors that enter the head, by default of the centre crop."""
        windows = Views().of(self).windows if window is None else window[None]
        return self._in_batches(_features, pixels, windows)[0]

    def score(self, split: Split) -> dict[str, float]:
        """The centre crop's loss and accuracies. Every host must call this, to score its share."""
        share = np.array_split(np.arange(len(split)), parallel.host_count())[parallel.host_index()]
        sums = metrics.Sums()
        for chunk in chunks(len(share), chunk_size(self.image_size, len(self.class_names))):
            rows = share[chunk]
            outcomes = metrics.Outcomes.of(plain(self, split.take(rows)), split.labels[rows])
            sums = sums.plus(outcomes.sums())
        return metrics.means(metrics.Sums(*parallel.sum_over_hosts(sums)))

    @functools.cached_property
    def _local(self) -> Devices:
        return self.devices.local

    @functools.cached_property
    def _replicated(self) -> Any:
        variables = self.variables
        # A user's model may hold our layers inside a scan, which knows of no further collection.
        if self.devices.platform == "cpu" and declares_head(self.model):
            blank = np.zeros((1, self.input_size, self.input_size, 3), np.float32)
            variables = prepared.prepare_kernels(self.model, variables, blank)
        return self.devices.replicate((variables, self.preprocess, np.float32(self.temperature)))

    def _in_batches(
        self, function: Callable[..., jax.Array], pixels: np.ndarray, windows: np.ndarray
    ) -> np.ndarray:
        """`function` of each window, [V, N, ...]."""
        devices, rows = len(self._local), self._device_batch(len(pixels))
        compiled = _compile(function, self.model, self.input_size, self._local)
        outputs = []
        for start in range(0, max(len(pixels), 1), devices * rows):
            shards = np.zeros((devices, rows, *pixels.shape[1:]), np.uint8)
            real = pixels[start : start + devices * rows]
            shards.reshape(devices * rows, *pixels.shape[1:])[: len(real)] = real
            outputs.append([compiled(shards, self._replicated, window) for window in windows])
        # [batches, V, devices, rows, F] to [V, N, F], without the padding
        stacked = np.array([[np.asarray(view) for view in batch] for batch in outputs])
        return stacked.swapaxes(0, 1).reshape(len(windows), -1, stacked.shape[-1])[:, : len(pixels)]

    def _device_batch(self, count: int) -> int:
        """A power of two, so that few programs compile, and no larger than `count` images need."""
        area = self.input_size**2
        rows = MOST_BATCH_PIXELS // area
        if self.devices.platform == "cpu":
            rows = min(rows, max(CPU_BATCH_PIXELS // area, LEAST_BATCH))
        rows = power_of_two_below(rows)
        while rows > 1 and rows // 2 * len(self._local) >= count:
            rows //= 2
        return rows


def _probabilities(model: nn.Module, size: int, pixels: Any, arrays: Any, window: Any) -> jax.Array:
    variables, preprocess, temperature = arrays
    options = {"preprocess": preprocess, "temperature": temperature, "window": window}
    return predict.probabilities(model, variables, pixels, input_size=size, **options)


def _features(model: nn.Module, size: int, pixels: Any, arrays: Any, window: Any) -> jax.Array:
    variables, preprocess, _ = arrays
    inputs = predict.model_inputs(pixels, window, preprocess, size)
    return logits_and_features(model, variables, inputs)[1]


@functools.lru_cache(maxsize=32)
def _compile(
    function: Callable[..., jax.Array], model: nn.Module, size: int, devices: Devices
) -> Callable[..., jax.Array]:
    forward = functools.partial(function, model, size)
    if len(devices) == 1:  # pmap takes 0.1 ms longer to dispatch, which a single image would feel
        return jax.jit(lambda shards, arrays, window: forward(shards[0], arrays, window)[None])
    return devices.map(forward, split_output=True)
