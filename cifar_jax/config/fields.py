"""The fields of a config, which know whether their value came from the user or from a recipe.

A recipe's momentum is dropped when the user picks an optimizer that has none, but a momentum
that the user chose is refused. Only the field can tell the two apart.
"""

import os
from typing import Any

from ml_collections import FieldReference

from cifar_jax import plugins
from cifar_jax.config.settings import OPTIMIZERS


class Field(FieldReference):
    def __init__(self, default: Any, kind: Any) -> None:
        super().__init__(default, field_type=kind)
        self.inherited, self.chosen = default, False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(plain(value), type_safe)
        self.chosen = True

    def inherit(self) -> None:
        """From now on, the present value counts as the recipe's."""
        self.inherited, self.chosen = self.get(), False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state  # in copies and pickles, the base class restores only its own fields


class SuitableRate(Field):
    """A learning rate that follows `optimizer.name` until it is given a value of its own."""

    def __init__(self, name: Field) -> None:
        super().__init__(None, float)
        self.name = name
        self.rates = {name: optimizer.rate for name, optimizer in OPTIMIZERS.items()}

    def get(self) -> float:
        if (own := super().get()) is not None:
            return own
        # We know no rate for a user's own optimizer, so it keeps the recipe's.
        return self.rates.get(self.name.get()) or self.rates[self.name.inherited]

    def inherit(self) -> None:
        self.rates[self.name.get()] = self.get()
        self.set(None)
        super().inherit()


def plain(value: Any) -> Any:
    """A value as a config holds it: numbers, text and tuples, and a class as its reference."""
    if isinstance(value, type):
        return plugins.name_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value
