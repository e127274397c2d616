"""Drop-in Flax layers that are fast on CPUs too. Their fields and variables are Flax's own."""

import flax.linen as nn

from cifar_jax.models.backend import plain_xla
from cifar_jax.models.normalization import BatchNorm, batch_statistics
from cifar_jax.models.pooling import max_pool

__all__ = ["BatchNorm", "Conv", "Dense", "Dropout", "batch_statistics", "max_pool", "plain_xla"]


class Conv(nn.Conv):
    """`nn.Conv`."""


class Dense(nn.Dense):
    """`nn.Dense`."""


class Dropout(nn.Dropout):
    """`nn.Dropout`."""
