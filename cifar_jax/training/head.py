"""Fit a model's head on the features of its frozen backbone, which are computed once and cached."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cifar_jax import metrics, parallel
from cifar_jax.data import Split
from cifar_jax.errors import UserError
from cifar_jax.inference.backbone import Backbone
from cifar_jax.inference.backend import CHUNK_OUTPUTS, chunks
from cifar_jax.inference.calibration import fit_temperature
from cifar_jax.inference.ensemble import Answers
from cifar_jax.inference.net import Net
from cifar_jax.inference.shared_backbone import Head, HeadOnly
from cifar_jax.models.head import declares_head
from cifar_jax.models.network import Network
from cifar_jax.training.losses import Loss, soft_targets
from cifar_jax.training.setup import Plan

logger = logging.getLogger(__name__)

# Factors on half the squared weights, beside the sum of the losses, for standardised features.
# The first stands unless validation clearly prefers another. Each starts from the one before it.
PENALTIES = (100.0, 1000.0, 300.0, 30.0, 10.0, 3.0, 1.0)
MOST_ITERATIONS = 200


def with_cached_features(net: Net, backbone: Backbone | None = None) -> Net:
    """The same net, which runs its backbone only on pictures that the cache has not seen."""
    cache = backbone or Backbone(net)

    def features(pixels: np.ndarray, windows: np.ndarray) -> np.ndarray:
        split = Split.from_arrays(pixels, np.zeros(len(pixels), np.int32))
        return np.stack([cache.features(split, window) for window in windows])

    return HeadOnly.of(net, features)


def check_head(plan: Plan) -> None:
    """Refuse `train.fit_head` where there is nothing to fit on, or no plain head to fit."""
    if not plan.config.init_from and plan.origin.architecture is None:
        raise UserError(
            f"train.fit_head needs trained weights, and {plan.config.model.name} has none. Give "
            "pretrained ones as model.name or a run as init_from, or use a recipe that trains "
            "from scratch, such as photos:scratch."
        )
    model: Any = plan.model
    plain = declares_head(model) and type(model).classify is Network.classify
    if not plain or "bias" not in plan.shapes["params"]["head"]:
        raise UserError(
            f"train.fit_head fits a dense layer with a bias, and the head of "
            f"{plan.config.model.name} is none. Set train.fit_head=false."
        )


def fit_head(plan: Plan, net: Net) -> tuple[Net, metrics.Sums]:
    """The net with a head that minimises the loss, and its scores on the training images."""
    train, val, backbone = plan.data.train, plan.data.val, Backbone(net)
    logger.info("Computing the features of the pictures that the cache does not have.")
    features = backbone.features(train)
    fits = _fits(plan, features)
    penalty, head = _choose(fits, backbone.features(val), val.labels) if val else next(fits)
    logger.info("Head: fitted on %s images, with the penalty %g", f"{len(train):,}", penalty)

    head = parallel.from_first_host(head)  # their processors may round differently
    sums = metrics.Sums()
    for rows in _chunks(plan, np.flatnonzero(train.labels >= 0)):
        outcomes = metrics.Outcomes.of(head.probabilities(features[rows]), train.labels[rows])
        sums = sums.plus(outcomes.sums())
    params = {**net.variables["params"], "head": head._asdict()}
    fitted = dataclasses.replace(net, variables={**net.variables, "params": params})
    return with_cached_features(fitted, backbone), sums


def _fits(plan: Plan, features: np.ndarray) -> Iterator[tuple[float, Head]]:
    """The best head under each penalty, by L-BFGS."""
    from scipy import optimize  # which loads slowly

    mean, std = features.mean(0), features.std(0)
    std = np.maximum(std, 1e-3 * std.mean() + 1e-12)  # a constant feature is not magnified
    labels, task = plan.data.train.labels, plan.task
    pieces = [
        jax.device_put(((features[rows] - mean) / std, labels[rows], plan.class_weights))
        for rows in _chunks(plan, np.arange(len(labels)))
    ]
    shape = (features.shape[1] + 1, len(plan.class_weights))  # the last row is the bias

    def objective(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        weights = flat.reshape(shape)
        gradient = penalty * np.vstack([weights[:-1], 0 * weights[-1]])
        value = np.sum(gradient * weights) / 2
        for piece in pieces:
            more = _loss_and_gradient(task.loss, task.label_smoothing, np.float32(weights), *piece)
            value, gradient = value + float(more[0]), gradient + np.asarray(more[1])
        return value / len(labels), gradient.ravel() / len(labels)

    flat = np.zeros(shape).ravel()
    for penalty in PENALTIES:
        options = {"maxiter": MOST_ITERATIONS, "gtol": 1e-4, "ftol": 1e-6}
        flat = optimize.minimize(objective, flat, penalty, "L-BFGS-B", True, options=options).x
        weights = flat.reshape(shape).astype(np.float32)
        kernel = weights[:-1] / std[:, None]  # so that the head takes raw features
        yield penalty, Head(kernel, weights[-1] - mean @ kernel)


def _choose(
    fits: Iterator[tuple[float, Head]], features: np.ndarray, labels: np.ndarray
) -> tuple[float, Head]:
    """By the validation loss, each at its own best temperature, as it will be used."""
    scored = []
    for penalty, head in fits:
        answers = Answers(head.probabilities(features)[None], np.ones(1, np.float32))
        probabilities = head.probabilities(features, fit_temperature(answers, labels))
        scored.append((metrics.Outcomes.of(probabilities, labels).losses, penalty, head))
    usual, best = scored[0], min(scored, key=lambda fit: fit[0].mean())
    gains = usual[0] - best[0]
    is_clear = gains.mean() > gains.std() / np.sqrt(max(len(gains) - 1, 1))
    return (best if is_clear else usual)[1:]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loss_and_gradient(
    loss: Loss, smoothing: float, weights: Any, features: Any, labels: Any, class_weights: Any
) -> tuple[jax.Array, jax.Array]:
    targets = soft_targets(labels, len(class_weights))

    def total(weights: jax.Array) -> jax.Array:
        logits = jnp.matmul(features, weights[:-1], precision="highest") + weights[-1]
        losses = loss(logits, optax.smooth_labels(targets, smoothing))
        return (losses * (targets * class_weights).sum(-1)).sum()

    return jax.value_and_grad(total)(weights)


def _chunks(plan: Plan, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Few enough rows at a time that their logits fit in memory."""
    size = max(CHUNK_OUTPUTS // len(plan.class_weights), 1)
    return (rows[chunk] for chunk in chunks(len(rows), size))
