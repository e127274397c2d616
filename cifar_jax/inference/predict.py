"""From variables and pixels to probabilities: the function that is run, and that is exported."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cifar_jax.transforms.preprocess import Preprocess
from cifar_jax.transforms.views import take_windows


def probabilities(
    model: nn.Module,
    variables: Any,
    pixels: ArrayLike,
    *,
    preprocess: Preprocess,
    input_size: int,
    temperature: ArrayLike = 1.0,
    window: ArrayLike | None = None,
) -> jax.Array:
    """uint8 [N, S, S, 3] to float32 [N, C], as seen through `window` or else the centre crop."""
    inputs = model_inputs(pixels, window, preprocess, input_size)
    logits = model.apply(variables, inputs, train=False)
    return jax.nn.softmax(jnp.asarray(logits, jnp.float32) / temperature)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def model_inputs(
    pixels: Any, window: ArrayLike | None, preprocess: Preprocess | None, size: int
) -> jax.Array:
    """uint8 [N, S, S, 3] to float32 [N, size, size, 3], in [0, 1] if there is no `preprocess`.

    `window` is one for all images [4], one for each [N, 4], or None for the centre crop.
    """
    if window is None:  # a fixed slice, which every export format can express
        margin = (pixels.shape[1] - size) // 2
        images = pixels[:, margin : margin + size, margin : margin + size] / 255
    else:
        images = take_windows(pixels / 255, window, size=size)
    return images if preprocess is None else preprocess(images)
