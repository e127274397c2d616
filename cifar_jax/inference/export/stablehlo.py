"""The whole program as a `jax.export` file, which needs JAX but no model's code."""

import dataclasses
import json

import jax
import jax.numpy as jnp

from cifar_jax.errors import UserError
from cifar_jax.inference.export import Exported
from cifar_jax.inference.export.program import Program
from cifar_jax.inference.run import Run
from cifar_jax.models.layers import plain_xla

PLATFORMS = ("cpu", "cuda", "tpu")


def encode(run: Run) -> Exported:
    program = Program(run)
    (batch,) = jax.export.symbolic_shape("batch")
    pixels = jax.ShapeDtypeStruct((batch, *program.image_shape), jnp.uint8)
    # By default, GPUs and TPUs would round the factors of float32 products.
    with plain_xla(), jax.default_matmul_precision("highest"):
        try:
            exported = jax.export.export(jax.jit(program.predict), platforms=PLATFORMS)(pixels)
        except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            raise UserError(
                f"The model cannot be traced with its batch size left open: {error}. "
                "Write x.shape[0] in place of len(x), or use --format=onnx."
            ) from error
    # The format has no field for metadata, and its function's name is free text.
    named = dataclasses.replace(exported, fun_name=json.dumps(program.description))
    return Exported(bytes(named.serialize()))
