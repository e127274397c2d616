"""Pictures that the net has a part in: what it relied on, and what it is fed."""

import jax
import numpy as np
from ml_collections import ConfigDict

from cifar_jax.data import Split
from cifar_jax.inference.net import Net
from cifar_jax.transforms.augment import Augmentation, Draw
from cifar_jax.transforms.views import view_set

INPUT_COLUMNS = 10
AUGMENTED_ROWS = 2


def occlusion_views(net: Net, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """uint8 [N, 1 + K, S, S, 3]: each image, then lit where it speaks for its `classes` [N, K]."""
    from cifar_jax.analysis.occlusion import detect, masks

    mask = masks(detect(net, pixels, classes), net.image_size)[..., None]
    lit = pixels[:, None] * mask + (0.2 * pixels[:, None] + [10, 20, 70]) * (1 - mask)
    return np.concatenate([pixels[:, None], lit.astype(np.uint8)], axis=1)


def input_rows(net: Net, augment: ConfigDict, train: Split) -> dict[str, np.ndarray]:
    """Rows of uint8 [N, S, S, 3]: training images, augmented twice, and the last preprocessed."""
    generator = np.random.default_rng(0)
    index = generator.choice(len(train), min(INPUT_COLUMNS, len(train)), replace=False)
    pixels = train.take(index)
    # A run folder is data, so the user's own augmentation that it names is not imported.
    augmentation = Augmentation(**augment)
    views = view_set(augment.views, image_size=net.image_size, crop=augment.crop)

    @jax.jit
    def as_in_training(epoch: int, view: jax.Array, images: jax.Array) -> tuple[jax.Array, ...]:
        run_key = jax.random.key(0)
        key, batch_key = jax.random.split(jax.random.fold_in(run_key, epoch))
        mask = jax.numpy.ones(len(index), bool)
        draw = Draw(
            view, jax.numpy.asarray(index), jax.numpy.int32(epoch), mask, batch_key, run_key
        )
        targets = jax.numpy.ones((len(index), 1))
        augmented, _ = augmentation(key, images, targets, draw=draw, size=net.input_size)
        return augmented, net.preprocess(augmented)

    rows = {"original": pixels}
    for epoch in range(AUGMENTED_ROWS):
        view = generator.integers(len(views.windows), size=len(index))
        augmented, inputs = jax.device_get(as_in_training(epoch, view, pixels))
        rows[f"augmented-{epoch + 1}"] = _to_pixels(augmented)
    low, high = np.percentile(inputs, [0.5, 99.5], axis=(1, 2, 3), keepdims=True)
    return {**rows, "preprocessed": _to_pixels((inputs - low) / np.maximum(high - low, 1e-6))}


def _to_pixels(images: np.ndarray) -> np.ndarray:
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)
