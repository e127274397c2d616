"""The run's seed, split into independent streams of random numbers."""

import enum

import jax


class Stream(enum.IntEnum):
    INIT = 0
    ORDER = 1  # then folded with the epoch
    EXTRA_ORDER = 2
    STEP = 3  # then folded with the step and the device
    IMAGE = 4  # draws that stay with an image for the whole run
    BATCH = 5  # draws that a whole batch shares, over all its microbatches and devices


def stream_key(seed: int | jax.Array, stream: int, *folded: int | jax.Array) -> jax.Array:
    key = jax.random.key(seed)
    for number in (stream, *folded):
        key = jax.random.fold_in(key, number)
    return key
