"""Settings, the recipes that fill them in, and the overrides that change them."""

from cifar_jax.config.tree import (
    assign,
    defaults,
    flatten,
    input_size,
    is_chosen,
    resolve,
    split_settings,
    suit_rates,
)

__all__ = [
    "assign",
    "defaults",
    "flatten",
    "input_size",
    "is_chosen",
    "resolve",
    "split_settings",
    "suit_rates",
]
