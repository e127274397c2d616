"""The images themselves: a net's worst mistakes, and its inputs."""

import jax
import numpy as np
from PIL import Image

from cifar_jax.data import Split
from cifar_jax.inference.classifier import Classifier
from cifar_jax.inference.evaluation import Evaluation
from cifar_jax.transforms.augment import Augmentation, Draw
from cifar_jax.transforms.views import view_set

TILE = 128  # pixels
GAP = 6
INPUT_COLUMNS = 10
AUGMENTED_ROWS = 2


def worst_mistakes(evaluation: Evaluation, most: int) -> np.ndarray:
    """The positions of wrong answers, the most confident first."""
    probabilities, labels = evaluation.probabilities, evaluation.labels
    wrong = np.flatnonzero(probabilities.argmax(-1) != labels)
    true = probabilities[wrong, labels[wrong]]  # orders those whose confidence rounds to 1
    return wrong[np.lexsort((true, -probabilities[wrong].max(-1)))][:most]


def occlusion_views(net: Classifier, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """uint8 [N, 1 + K, S, S, 3]: each image, then lit where it speaks for its `classes` [N, K]."""
    from cifar_jax.analysis.occlusion import detect, masks

    mask = masks(detect(net, pixels, classes), net.image_size)[..., None]
    lit = pixels[:, None] * mask + (0.2 * pixels[:, None] + [10, 20, 70]) * (1 - mask)
    return np.concatenate([pixels[:, None], lit.astype(np.uint8)], axis=1)


def input_rows(net: Classifier, train: Split) -> np.ndarray:
    """uint8 [rows, N, T, T, 3]: training images, augmented twice, and the last preprocessed."""
    generator = np.random.default_rng(0)
    index = generator.choice(len(train), min(INPUT_COLUMNS, len(train)), replace=False)
    pixels = train.take(index)
    augmentation = Augmentation(**net.config.augment)
    views = view_set(augmentation.views, image_size=net.image_size, crop=augmentation.crop)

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
        return augmented, net.fitted(augmented)

    rows = [pixels]
    for epoch in range(AUGMENTED_ROWS):
        view = generator.integers(len(views.windows), size=len(index))
        augmented, inputs = jax.device_get(as_in_training(epoch, view, pixels))
        rows.append(_to_pixels(augmented))
    low, high = np.percentile(inputs, [0.5, 99.5], axis=(1, 2, 3), keepdims=True)
    rows.append(_to_pixels((inputs - low) / np.maximum(high - low, 1e-6)))
    return np.array([[enlarge(image) for image in row] for row in rows])


def enlarge(image: np.ndarray) -> np.ndarray:
    """uint8 [S, S, 3] at a tile's size. Small images keep their sharp pixels."""
    method = Image.Resampling.NEAREST if len(image) <= TILE // 2 else Image.Resampling.BICUBIC
    return np.asarray(Image.fromarray(image).resize((TILE, TILE), method))


def strip(images: np.ndarray) -> np.ndarray:
    """uint8 [N, S, S, 3] as tiles side by side."""
    gap = np.full((TILE, GAP, 3), 255, np.uint8)
    return np.hstack([part for image in images for part in (gap, enlarge(image))][1:])


def _to_pixels(images: np.ndarray) -> np.ndarray:
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)
