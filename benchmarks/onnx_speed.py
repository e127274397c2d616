"""Time exported ONNX files beside PyTorch and PyTorch's own export, and print a Markdown table.

Weights and images are random, so every layer but the head is put into int8 whatever its error.
"""

import argparse
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import report
from benchmarks.compare import FAMILIES, PRETRAINED
from benchmarks.timing import alternate, repeated
from cifar_jax import get_config
from cifar_jax.config import input_size
from cifar_jax.files import write_json
from cifar_jax.inference.onnx_file import run_session, start_session

Predict = Callable[[np.ndarray], np.ndarray]
MEAN, STD = np.array([[0.49, 0.48, 0.45], [0.25, 0.24, 0.26]], np.float32)
CALIBRATION_IMAGES = 10


class Row(NamedTuple):
    model: str
    batch: int
    images_per_second: dict[str, float]

    def ratios(self) -> dict[str, float]:
        speed = self.images_per_second
        fastest = max(value for side, value in speed.items() if side.startswith("PyTorch"))
        return {
            "int8 vs PyTorch's best": speed["int8"] / fastest,
            "float32 vs its export": speed["float32"] / speed["its export"],
            "int8 vs its export in int8": speed["int8"] / speed["its export in int8"],
        }


def our_files(model: Any, pixels: np.ndarray) -> dict[str, Predict]:
    from cifar_jax.inference import predict
    from cifar_jax.inference.export.onnx.quantizing import quantize
    from cifar_jax.inference.export.onnx.writing import finish, translate
    from cifar_jax.transforms.preprocess import Preprocess

    size = pixels.shape[1]
    options: dict[str, Any] = {"preprocess": Preprocess(MEAN, STD), "input_size": size}
    function = functools.partial(predict.probabilities, model, _weights(model, size), **options)
    graph = translate(function, pixels.shape[1:])
    graphs = {"float32": graph, "int8": quantize(graph, pixels, tolerance=np.inf).graph}
    return {name: _predictor(finish(graph).SerializeToString()) for name, graph in graphs.items()}


def torch_modes(net: Any, size: int, *, compiled: bool) -> dict[str, Predict]:
    """With BatchNorm folded, and weights cast once."""
    from benchmarks import torch_steps
    from cifar_jax.transforms.preprocess import Preprocess
    from cifar_jax.transforms.views import view_set

    modes = torch_steps.modes("cpu", "bfloat16", compiled=compiled)
    modes[0] = modes[0]._replace(precision="float32", channels_last=True)
    plain, fitted = view_set("plain", image_size=size), Preprocess(MEAN, STD)
    return {f"PyTorch {m}": torch_steps.predictor(net, m, fitted, plain, size) for m in modes}


def torch_files(net: Any, pixels: np.ndarray) -> dict[str, Predict]:
    """`torch.onnx.export`, and that file after ONNX Runtime's own static quantization."""
    import torch
    from onnxruntime import quantization

    class FromPixels(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net
            self.mean, self.std = (torch.tensor(255 * v)[:, None, None] for v in (MEAN, STD))

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return self.net((pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std).softmax(1)

    class Images(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter([{"pixels": pixels[:2]}])

        def get_next(self) -> Any:
            return next(self.batches, None)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        whole, small = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(
            FromPixels().eval(),
            (torch.from_numpy(pixels[:2]),),
            whole,
            input_names=["pixels"],
            dynamic_axes={"pixels": {0: "batch"}},
            opset_version=20,
            dynamo=False,
        )
        unsigned = quantization.QuantType.QUInt8
        quantization.quant_pre_process(whole, small, skip_symbolic_shape=True)
        quantization.quantize_static(
            small, small, Images(), per_channel=True, activation_type=unsigned
        )
        return {
            "its export": _predictor(whole.read_bytes()),
            "its export in int8": _predictor(small.read_bytes()),
        }


def measure(name: str, args: argparse.Namespace) -> Iterator[Row]:
    from benchmarks import backbones, torch_nets
    from cifar_jax.models import create_model

    family = (FAMILIES | PRETRAINED)[name]
    classes, large = 100 if family.places else 10, args.batch or family.large_batch[0]
    if backbone := backbones.BACKBONES.get(name):
        size, model = backbone.image_size, create_model(backbone.name, num_classes=classes)
        net = backbones.create_twin(backbone.name, size=size, num_classes=classes).eval()
    else:
        config = get_config(family.recipe)
        size, model = input_size(config), create_model(**config.model, num_classes=classes)
        net = torch_nets.create_net(**config.model, num_classes=classes, size=size).eval()
    shape = (max(large, CALIBRATION_IMAGES), size, size, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    sides = {
        **our_files(model, pixels[:CALIBRATION_IMAGES]),
        **torch_modes(net, size, compiled=args.compile),
        **torch_files(net, pixels),
    }
    for batch in (1, large):
        work = {side: repeated(functools.partial(f, pixels[:batch])) for side, f in sides.items()}
        times = alternate(work, seconds=args.seconds, rounds=args.rounds)
        yield Row(name, batch, {side: batch / seconds for side, seconds in times.items()})


def render(rows: Sequence[Row]) -> str:
    """One table for single images and one for batches, each ending in its geometric means."""
    tables = []
    for part in (rows[0::2], rows[1::2]):
        sides, ratios = part[0].images_per_second, [row.ratios() for row in part]
        lines = [
            [
                row.model,
                str(row.batch),
                *map(report.figure, row.images_per_second.values()),
                *(f"{ratio:.2f}x" for ratio in its_ratios.values()),
            ]
            for row, its_ratios in zip(part, ratios, strict=True)
        ]
        means = (statistics.geometric_mean(each[name] for each in ratios) for name in ratios[0])
        lines.append(["Geometric mean", "", *[""] * len(sides), *(f"{m:.2f}x" for m in means)])
        tables.append(report.table(["Model", "Batch", *sides, *ratios[0]], lines))
    return "\n\n".join([*tables, "Images a second."])


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.timing_parser(__doc__)
    add = parser.add_argument
    known = FAMILIES | PRETRAINED
    add("--models", type=report.names_from(known), default=FAMILIES, help=", ".join(known))
    add("--compile", action="store_true", help="add torch.compile")
    add("--batch", type=report.above_zero(int), help="in place of each large batch")
    parser.set_defaults(seconds=0.2)
    args = parser.parse_args(argv)

    import onnxruntime

    facts = report.machine()
    facts["versions"]["onnxruntime"] = onnxruntime.__version__
    rows: list[Row] = []
    for name in args.models:
        for row in measure(name, args):
            rows.append(row)
            ratios = ", ".join(f"{key} {value:.2f}x" for key, value in row.ratios().items())
            report.progress(f"{name} {row.batch}: {ratios}")
            if args.json:
                write_json(args.json, {**facts, "rows": [row._asdict() for row in rows]})
    print(f"{render(rows)} On {report.describe(facts)}")


def _predictor(content: bytes) -> Predict:
    return functools.partial(run_session, start_session(content))


def _weights(model: Any, size: int) -> Any:
    """Some gains and slopes are negative, as after training, which rules some shortcuts out."""
    import jax

    from cifar_jax.models.layers import plain_xla

    random = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> np.ndarray:
        values, name = random.standard_normal(leaf.shape, np.float32), path[-1].key
        if name in ("var", "scale"):
            return 1 + abs(values) if name == "var" else 1 + values / 2
        return values / np.float32(np.prod(leaf.shape[:-1]) ** 0.5 if leaf.ndim > 1 else 5)

    blank = np.zeros((1, size, size, 3), np.float32)
    with plain_xla():
        shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), blank, train=False))
    return jax.tree_util.tree_map_with_path(draw, shapes)


if __name__ == "__main__":
    report.run_main(main)
