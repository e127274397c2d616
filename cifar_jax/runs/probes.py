"""What a user's code computes for fixed inputs. A run keeps that, and so notices edited code."""

import zlib
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from cifar_jax.errors import UserError
from cifar_jax.models.head import variable_shapes
from cifar_jax.models.layers import plain_xla
from cifar_jax.runs.folder import RunFolder

KEPT_VALUES = 24
MOST_MIXED = 2**16
TOLERANCE = 2e-3  # of the largest value: far above rounding, on any hardware

Probe = list[float]
_latest: dict[Any, Probe] = {}  # of each model that this process has probed


def of_outputs(tree: Any) -> Probe:
    """A few fixed random mixtures of the values in a tree of arrays."""
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)
    values = values[:: len(values) // MOST_MIXED + 1]
    return (fixed_normal("mixture", (KEPT_VALUES, len(values))) @ values).tolist()


def of_model(model: nn.Module, size: int, *, train: bool) -> Probe:
    """The logits under made-up weights, so that one probe serves all of a run's checkpoints."""
    model = model.clone(dtype=np.dtype("float32"), axis_name=None)
    images = fixed_normal("images", (4, size, size, 3))
    variables = jax.tree.map_with_path(_made_up, variable_shapes(model, images))

    def logits(variables: Any, images: Any) -> Any:
        rngs = {"dropout": jax.random.key(0)}
        return model.apply(variables, images, train=train, rngs=rngs, mutable=["batch_stats"])[0]

    with plain_xla(), jax.default_matmul_precision("highest"):
        outputs = jax.jit(logits)(variables, images)
    if np.shape(outputs) != (len(images), model.num_classes):
        raise UserError(
            f"The model {type(model).__name__} gives shape {np.shape(outputs)} for 4 images. "
            f"It must give one logit for each class: (4, {model.num_classes})."
        )
    probe = of_outputs(outputs)
    # A notebook can edit a class in place, and JAX would go on running what it traced before.
    if not np.array_equal(_latest.get((model, size, train), probe), probe, equal_nan=True):
        jax.clear_caches()
    _latest[model, size, train] = probe
    return probe


def changed(old: Mapping[str, Probe], new: Mapping[str, Probe]) -> list[str]:
    """The keys that both have, and whose code computes something else now."""
    return [
        key
        for key in new
        if key in old
        and not np.allclose(old[key], new[key], 0, TOLERANCE * np.abs(old[key]).max(), True)
    ]


def check_model(folder: RunFolder, model: nn.Module, size: int) -> None:
    """Refuse to put a run's weights into a user's model that has been edited since."""
    saved = folder.record().get("probes", {})
    if "model" in saved and changed(saved, {"model": of_model(model, size, train=False)}):
        raise UserError(
            f"The code of {type(model).__name__} has changed since {folder.path} was trained, so "
            "its weights would give wrong answers. Restore the code, or train again with "
            "--overwrite."
        )


def fixed_normal(name: str, shape: tuple[int, ...]) -> np.ndarray:
    # Unlike Generator, RandomState promises the same numbers in every NumPy release.
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype("f4")


def _made_up(path: Any, kind: jax.ShapeDtypeStruct) -> np.ndarray:
    values = fixed_normal("/".join(str(entry.key) for entry in path), kind.shape)
    if kind.ndim > 1:
        values *= np.sqrt(2 * kind.shape[-1] / max(kind.size, 1))  # He's, so that signals last
    else:
        values = values / 10 + (path[-1].key in ("scale", "var"))
    return np.asarray(values, kind.dtype)
