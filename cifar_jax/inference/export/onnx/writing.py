"""From a JAX function to a graph, and from a graph to the bytes of a run's file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from cifar_jax.errors import UserError
from cifar_jax.inference.export.onnx.folding import fold
from cifar_jax.inference.export.onnx.fusing import fuse
from cifar_jax.inference.export.onnx.graph import Node, ordered, to_model
from cifar_jax.inference.export.onnx.layout import channels_first
from cifar_jax.inference.export.onnx.tracing import trace
from cifar_jax.inference.export.program import Program
from cifar_jax.inference.onnx_file import metadata
from cifar_jax.inference.run import Run
from cifar_jax.runs.pictures import pictures_of

MAX_BYTES = 2 * 10**9  # Protobuf's limit is 2 GiB.


def translate(function: Callable[[Any], Any], shape: Sequence[int], dtype: Any = np.uint8) -> Node:
    """The simplified graph of a function of a batch [N, *shape], with channels still last."""
    return fold(fuse(trace(function, shape, dtype)))


def finish(graph: Node) -> onnx.ModelProto:
    """The graph as a valid ONNX model, from `pixels` to `probabilities`."""
    size = sum(x.nbytes for n in ordered(graph) for x in n.inputs if isinstance(x, np.ndarray))
    if size > MAX_BYTES:
        raise UserError(
            f"The weights take {size / 1e9:.1f} GB, and one ONNX file holds {MAX_BYTES / 1e9:g}. "
            "Export fewer runs together, or use --format=safetensors."
        )
    return to_model({"probabilities": channels_first(graph)})


class Writer:
    """Writes graphs of one run, each with the run's metadata."""

    def __init__(self, run: Run, data: Any = None) -> None:
        self.program = program = Program(run)
        trained = [pictures_of(folder, data).trained for folder in run.member_folders]
        hashes = np.concatenate([np.zeros(0, np.uint64), *trained])
        self.metadata = metadata(run.classes, program.decoding, program.input_size, hashes)

    def content(self, graph: Node) -> bytes:
        model = finish(graph)
        onnx.helper.set_model_props(model, self.metadata)
        content = model.SerializeToString()
        try:
            onnx.checker.check_model(content, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise untranslatable(str(error).strip()) from error
        return content


def untranslatable(cause: str) -> UserError:
    return UserError(
        f"This model does not translate to ONNX, so nothing was written: {cause}. "
        "Try --format=stablehlo."
    )
