"""Training objectives, and the scores that every log and report shows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def soft_targets(labels: jax.Array, num_classes: int) -> jax.Array:
    """int [N] to float32 [N, C]: one-hot, or uniform for a negative example (label -1)."""
    return jnp.where(labels[:, None] < 0, 1 / num_classes, jax.nn.one_hot(labels, num_classes))


def objective(
    logits: jax.Array, targets: jax.Array, *, name: str, label_smoothing: float = 0.0
) -> jax.Array:
    """Each example's loss, [N], from logits and soft targets, both [N, C]."""
    targets = optax.smooth_labels(targets, label_smoothing)
    if name == "squared_error":
        return optax.squared_error(jax.nn.softmax(logits), targets).mean(-1)
    return optax.softmax_cross_entropy(logits, targets)


def _rank(scores: np.ndarray | jax.Array, labels: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    """How many classes precede the true one. A tie goes to the lower class, as in argmax."""
    true = scores[np.arange(len(labels)), labels][:, None]
    earlier = np.arange(scores.shape[-1]) < labels[:, None]
    return ((scores > true) | ((scores == true) & earlier)).sum(-1)


def batch_sums(logits: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
    """[count, cross-entropy, top-1 hits, top-5 hits], summed over the rows of `mask`."""
    rank = _rank(logits, targets.argmax(-1))
    loss = optax.softmax_cross_entropy(logits, targets)
    rows = jnp.stack([jnp.ones_like(loss), loss, rank < 1, rank < 5])
    return jnp.where(mask, rows, 0).sum(-1)


def prediction_sums(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The same four sums from probabilities [N, C] and labels [N], in float64."""
    rank = _rank(probabilities, labels)
    true = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    loss = -np.log(np.maximum(true, np.finfo(np.float32).tiny))
    return np.array([len(labels), loss.sum(), (rank < 1).sum(), (rank < 5).sum()])


def means(sums: np.ndarray | list[float]) -> dict[str, float]:
    """Sums are divided once, at the end, so uneven batches weigh what they should."""
    count, *totals = sums
    names = ("loss", "accuracy", "top5_accuracy")
    return {name: float(value / count) for name, value in zip(names, totals, strict=True)}


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Counts [true class, predicted class]."""
    cells = labels.astype(np.int64) * num_classes + predicted
    return np.bincount(cells, minlength=num_classes**2).reshape(num_classes, num_classes)


def scores(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """What `evaluate` prints. Classes with no image do not count toward the mean recall."""
    sizes = np.bincount(labels)
    hits = np.bincount(labels, weights=probabilities.argmax(-1) == labels)
    return {
        "count": len(labels),
        **means(prediction_sums(probabilities, labels)),
        "mean_class_recall": float((hits[sizes > 0] / sizes[sizes > 0]).mean()),
    }
