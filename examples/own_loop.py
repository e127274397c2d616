"""Your own training loop around one of our models: python examples/own_loop.py"""

from typing import Any

import jax
import numpy as np
import optax

from cifar_jax.data import load_dataset
from cifar_jax.models import create_model
from cifar_jax.optim import create_optimizer


def main(steps: int = 150) -> float:
    data = load_dataset("digits", image_size=8)
    assert data.train is not None and data.test is not None
    model = create_model("small_cnn", num_classes=10, width=0.25, batch_norm=True, dropout=0.1)
    optimizer = create_optimizer("adam", optax.cosine_decay_schedule(5e-3, steps))

    @jax.jit
    def step(variables: Any, state: Any, images: Any, labels: Any, key: Any) -> Any:
        def loss(params: Any) -> Any:
            logits, updated = model.apply(
                {**variables, "params": params},
                images / 255,
                train=True,
                rngs={"dropout": key},
                mutable=["batch_stats"],
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

        gradients, updated = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradients, state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **updated}, state

    init_key, dropout_key = jax.random.split(jax.random.key(0))
    init = jax.jit(model.init, static_argnames="train")
    variables = init(init_key, np.zeros((1, 8, 8, 3), np.float32), train=False)
    state = optimizer.init(variables["params"])
    batches = np.random.default_rng(0).integers(len(data.train), size=(steps, 64))
    for rows, key in zip(batches, jax.random.split(dropout_key, steps), strict=True):
        images, labels = data.train.take(rows), data.train.labels[rows]
        variables, state = step(variables, state, images, labels, key)

    predict = jax.jit(model.apply, static_argnames="train")
    logits = predict(variables, data.test.take(np.arange(len(data.test))) / 255, train=False)
    return float((logits.argmax(-1) == data.test.labels).mean())


if __name__ == "__main__":
    print(f"Test accuracy: {main():.1%}")
