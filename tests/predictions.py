"""Stand-ins for trained runs, for tests of what lies above the net."""

import dataclasses
import json
import shutil
from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from cifar_jax.data import Decoding
from cifar_jax.transforms.views import centre_window


@dataclasses.dataclass
class NumPyBackend:
    """`logits` maps float pixels [N, S, S, 3] to [N, C]."""

    logits: Callable
    class_names: tuple[str, ...] = ("a", "b")
    decoding: Decoding = Decoding(8)  # noqa: RUF009
    input_size: int = 8

    def probabilities(self, pixels, windows):
        views = [centre_window(pixels, window, self.input_size) for window in windows]
        return np.stack([softmax(self.logits(v.astype(np.float32)), axis=-1) for v in views])


def edited(folder, copy, **changes):
    """A copy of a run, with other values at the top of its config.json or inside a group."""
    record = json.loads((shutil.copytree(folder, copy) / "config.json").read_text())
    for key, value in changes.items():
        record[key] = {**record[key], **value} if isinstance(value, dict) else value
    (copy / "config.json").write_text(json.dumps(record))
    return copy
