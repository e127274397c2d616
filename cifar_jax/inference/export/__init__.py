"""A run's net as one file that can be used without this package. See docs/export.md."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from cifar_jax.errors import UserError, suggest
from cifar_jax.files import atomic
from cifar_jax.inference.classifier import Classifier, build_model
from cifar_jax.inference.run import Run
from cifar_jax.models.layers import plain_xla

PLATFORMS = ("cpu", "cuda", "tpu")


def export(run: Run, output: Path, *, format: str) -> None:
    """Write a single run as "stablehlo", a whole program, or "safetensors", its weights."""
    encoders = {"stablehlo": _stablehlo, "safetensors": _safetensors}
    if format not in encoders:
        raise UserError(f"There is no export format {format}. {suggest(format, encoders)}")
    output = Path(output)
    if output.is_dir():
        raise UserError(f"{output} is a folder. Name a file, such as {output / 'model'}.{format}.")
    content = encoders[format](run.single("net to export"))
    with atomic(output) as draft:
        draft.write_bytes(content)


def _stablehlo(net: Classifier) -> bytes:
    model = build_model(net.config, len(net.class_names), jnp.dtype("float32"))
    margin = (net.image_size - net.input_size) // 2
    centre = slice(margin, margin + net.input_size)

    def predict(pixels: jax.Array) -> jax.Array:
        inputs = net.fitted(pixels[:, centre, centre] / 255)
        logits = model.apply(net.variables, inputs, train=False)
        return jax.nn.softmax(jnp.asarray(logits, jnp.float32))

    (batch,) = jax.export.symbolic_shape("batch")
    pixels = jax.ShapeDtypeStruct((batch, net.image_size, net.image_size, 3), jnp.uint8)
    # By default, GPUs and TPUs would round the factors of float32 products.
    with plain_xla(), jax.default_matmul_precision("highest"):
        exported = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(pixels)
    # The format has no field for metadata, and its function's name is free text.
    return bytes(dataclasses.replace(exported, fun_name=json.dumps(_description(net))).serialize())


def _safetensors(net: Classifier) -> bytes:
    tree = {**net.variables, "preprocess": net.fitted.arrays()}
    named = traverse_util.flatten_dict(tree, sep="/")
    arrays = {name: np.asarray(array, order="C") for name, array in named.items()}
    facts = {
        **_description(net),
        "input_size": net.input_size,
        "model": net.config.model.to_dict(),
        "preprocess": net.config.preprocess.to_dict(),
    }
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    return safetensors.numpy.save(arrays, {"format": "flax", **metadata})


def _description(net: Classifier) -> dict[str, Any]:
    return {"class_names": net.class_names, "image_size": net.image_size}
