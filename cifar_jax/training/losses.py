"""What training minimises. A loss maps logits and soft targets, both [N, C], to values [N]."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cifar_jax import metrics
from cifar_jax.data.dataset import NEGATIVE
from cifar_jax.errors import UserError

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def squared_error(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Between the probabilities and the targets, averaged over the classes."""
    return optax.squared_error(jax.nn.softmax(logits), targets).mean(-1)


LOSSES: dict[str, Loss] = {
    "cross_entropy": optax.softmax_cross_entropy,
    "squared_error": squared_error,
}


def soft_targets(labels: jax.Array, num_classes: int) -> jax.Array:
    """int [N] to float32 [N, C]: one-hot, or uniform for a negative example."""
    one_hot = jax.nn.one_hot(labels, num_classes)
    return jnp.where(labels[:, None] == NEGATIVE, 1 / num_classes, one_hot)


def class_weights(setting: str | Sequence[float], labels: np.ndarray, classes: int) -> np.ndarray:
    """`loss.class_weights` as float32 [C].

    The mean over the training `labels` is 1, so the weights leave the learning rate as it was.
    """
    counts = np.bincount(labels[labels != NEGATIVE], minlength=classes)
    if setting == "balanced":
        weights = 1 / np.maximum(counts, 1)
    elif len(setting) in (0, classes):
        weights = np.array(setting or [1.0] * classes, float)
    else:
        raise UserError(
            f"loss.class_weights has {len(setting)} numbers, but the data has {classes} classes. "
            "Give one for each, in the order of the class names, or use balanced."
        )
    if not weights @ counts:
        raise UserError("loss.class_weights gives every training image the weight 0. Raise one.")
    return (weights * counts.sum() / (weights @ counts)).astype(np.float32)


def score_sums(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> metrics.Sums:
    """What is reported. It is cross-entropy whatever the loss, so that runs can be compared."""
    losses = jnp.where(weights > 0, optax.softmax_cross_entropy(logits, targets), 0)
    return metrics.sums(metrics.rank(logits, targets.argmax(-1)), losses, weights)
