"""ONNX: the run's own prediction function is translated, so that no net is written twice.

The steps, each a file: `tracing` (with the table in `primitives`), `fusing`, `folding`, for int8
`quantizing`, and `layout`. They all work on the small graph that `graph` defines.
"""

from typing import TYPE_CHECKING, Any

from cifar_jax.errors import UserError
from cifar_jax.inference.export import Exported
from cifar_jax.inference.onnx_file import require

if TYPE_CHECKING:
    from cifar_jax.inference.run import Run

require("onnx")
require("onnxruntime")


def encode(run: "Run", *, quantize: str | None = None, data: Any = None) -> Exported:
    """The run's file, checked against the run.

    Args:
        run: One net or an ensemble.
        quantize: None for float32, or "int8".
        data: The run's data, if it has moved or was given as arrays. int8 is calibrated on it.
    """
    from cifar_jax.inference.export.onnx import trial, writing

    if quantize not in (None, "int8"):
        raise UserError(f"There is no quantization {quantize}. Use int8, or leave it out.")
    writer = writing.Writer(run, data)
    images = trial.find_images(writer.program, data) if quantize else None
    graph = writing.translate(writer.program.predict, writer.program.image_shape)
    content = writer.content(graph)
    report = trial.check(content, writer.program)
    if images is None:
        return Exported(content, report)

    from cifar_jax.inference.export.onnx import quantizing

    quantized = quantizing.quantize(graph, images.calibration)
    small = writer.content(quantized.graph)
    layers = f"{quantized.integer_layers} of {quantized.layers} layers compute in int8."
    return Exported(small, f"{report}\n{layers}\n{trial.compare(content, small, images)}")
