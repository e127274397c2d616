"""One net's weights and preprocessing as a safetensors file, with what it takes to rebuild it."""

import json

import numpy as np
import safetensors.numpy
from flax import traverse_util

from cifar_jax.inference.export import Exported
from cifar_jax.inference.export.program import Program
from cifar_jax.inference.run import Run


def encode(run: Run) -> Exported:
    net = run.single("set of weights")
    tree = {**net.variables, "preprocess": net.preprocess.arrays()}
    named = traverse_util.flatten_dict(tree, sep="/")
    arrays = {name: np.asarray(array, order="C") for name, array in named.items()}
    model = run.config.model.to_dict()
    if architecture := run.member_folders[0].record().get("architecture"):
        model["architecture"] = architecture
    facts = {
        **Program(run).description,
        "temperature": net.temperature,
        "model": model,
        "preprocess": run.config.preprocess.to_dict(),
    }
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    return Exported(safetensors.numpy.save(arrays, {"format": "flax", **metadata}))
