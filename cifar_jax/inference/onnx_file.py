"""The backend that runs an exported .onnx file, with ONNX Runtime and without JAX."""

import base64
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.data import Decoding
from cifar_jax.errors import UserError
from cifar_jax.transforms.views import centre_window

BATCH_PIXELS = 2**16  # The maps of a larger batch no longer fit in the processor's caches.
# Enough of a hash to tell pictures apart: of 20 million others, one is taken for one of CIFAR's.
HASH_BYTES = 5


class OnnxFile:
    """A file that `export` wrote. `content` stands in for one that is not yet on the disk."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        require("onnxruntime")
        try:
            content = path.read_bytes() if content is None else content
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        try:
            self._session = start_session(content)
        except Exception as error:  # The runtime's errors share no other base.
            raise UserError(
                f"{path} is cut short, damaged, or not an ONNX model that this onnxruntime can "
                f"load. Copy or export it again. The runtime says: {_gist(error)}"
            ) from error
        try:
            self._read_metadata(self._session.get_modelmeta().custom_metadata_map)
        except (KeyError, TypeError, ValueError, UserError) as error:
            cause = f"its metadata lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{path} is not a classifier as cifar-jax writes them: {cause}. "
                "Make one with: cifar-jax export RUN --format=onnx --output=FILE.onnx"
            ) from error

    def probabilities(self, pixels: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """uint8 [N, S, S, 3], seen through each of `windows` [V, 4], to float32 [V, N, C]."""
        return np.stack([self.run(centre_window(pixels, w, self.input_size)) for w in windows])

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 [N, S, S, 3] to the centre crop's probabilities, float32 [N, C]."""
        if not len(pixels):
            return np.zeros((0, len(self.class_names)), np.float32)
        return run_session(self._session, pixels)

    def trained_on(self, hashes: np.ndarray) -> np.ndarray:
        """bool [N]: whether the weights were trained on the pictures with these uint64 hashes."""
        return np.isin(_shorten(hashes), self._trained_on)

    def _read_metadata(self, texts: dict[str, str]) -> None:
        keys = ("class_names", "decoding", "input_size", "trained_on")
        names, rule, side, hashes = (json.loads(texts[key]) for key in keys)
        self.class_names: tuple[str, ...] = tuple(map(str, names))
        self.decoding, self.input_size = Decoding.from_json(rule), int(side)
        self._trained_on = np.frombuffer(base64.b64decode(hashes), f"S{HASH_BYTES}")

        size = self.decoding.image_size
        ends = [*self._session.get_inputs(), *self._session.get_outputs()]
        if not 0 < self.input_size <= size or [
            (end.name, end.type, end.shape[1:]) for end in ends
        ] != [
            ("pixels", "tensor(uint8)", [size, size, 3]),
            ("probabilities", "tensor(float)", [len(self.class_names)]),
        ]:
            raise ValueError("its input and output do not match its metadata")


def metadata(
    class_names: tuple[str, ...], decoding: Decoding, input_size: int, trained_on: np.ndarray
) -> dict[str, str]:
    """What a file must say about itself. `trained_on` holds uint64 hashes of pictures."""
    facts = {
        "trained_on": base64.b64encode(np.unique(_shorten(trained_on)).tobytes()).decode(),
        "input_size": input_size,
        "image_size": decoding.image_size,
        "decoding": decoding.to_json(),
        "class_names": class_names,
    }
    return {key: json.dumps(value) for key, value in facts.items()}


def require(package: str) -> Any:
    """A package of the `onnx` extra, or the advice to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UserError(
            f"ONNX files need the package {package}. Install it: pip install 'cifar-jax[onnx]'"
        ) from error


def start_session(content: bytes, *, optimise: bool = True) -> Any:
    """A session on the CPU. Without `optimise` it starts sooner, which suits a single call."""
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    # Idle threads would go on spinning, on the cores that decode the next pictures.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
    return runtime.InferenceSession(content, options, ["CPUExecutionProvider"])


def run_session(session: Any, pixels: np.ndarray) -> np.ndarray:
    """The session's output for uint8 [N, S, S, 3], some images at a time."""
    batch = max(BATCH_PIXELS // pixels.shape[1] ** 2, 1)
    parts = (pixels[start : start + batch] for start in range(0, len(pixels), batch))
    return np.concatenate([session.run(None, {"pixels": part})[0] for part in parts])


def _shorten(hashes: np.ndarray) -> np.ndarray:
    return hashes.astype(">u8").view("S8").astype(f"S{HASH_BYTES}")


def _gist(error: Exception) -> str:
    return " ".join(str(error).split(" : ")[-1].split())[:200]
