"""Users' own code, which settings name as `package.module:name`."""

import importlib
import re
from typing import Any

from cifar_jax.errors import UserError

# What this process was handed as objects, which may have no importable name.
_given: dict[str, Any] = {}


def is_reference(value: Any) -> bool:
    """Whether a setting's value has the form `package.module:name`."""
    module, _, attribute = value.partition(":") if isinstance(value, str) else ("", "", "")
    return all(part.isidentifier() for part in (*module.split("."), attribute))


def name_of(given: Any) -> str:
    """The reference under which a class or function is recorded, and `find` gives it back."""
    named = given if hasattr(given, "__name__") else type(given)
    # Names such as <lambda> lose what a reference cannot hold.
    module, attribute = (
        re.sub(r"[^\w.]|\b\d+", "", str(n)) for n in (named.__module__, named.__name__)
    )
    name = f"{module}:{attribute}"
    _given[name] = given
    return name


def was_given(reference: str) -> bool:
    """Whether `find` needs to import nothing, since the program itself handed the object over."""
    return reference in _given


def find(key: str, reference: str) -> Any:
    """Import what the setting `key` names."""
    if reference in _given:
        return _given[reference]
    if not is_reference(reference):
        raise UserError(f"{key}={reference} is not of the form package.module:name.")
    module, _, attribute = reference.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"{key}={reference} cannot be imported: {error}. "
            "Mend or install it, or add its folder to PYTHONPATH."
        ) from error
    if not callable(found):
        raise UserError(f"{key}={reference}: {module} has no function or class {attribute}.")
    return found
