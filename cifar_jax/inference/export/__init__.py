"""A run as one file that can be used without this package. See docs/export.md.

Each format is a module here with a function `encode(run, **options)`, named in `FORMATS`.
"""

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from cifar_jax.errors import UserError, suggest
from cifar_jax.files import atomic

if TYPE_CHECKING:
    from cifar_jax.inference.run import Run

FORMATS = ("onnx", "stablehlo", "safetensors")  # each is its module's name and its files' suffix


class Exported(NamedTuple):
    content: bytes
    report: str = ""  # what was checked and measured, for the user to read


def export(run: "Run", output: str | Path, *, format: str, **options: Any) -> str:
    """Write the run in one of `FORMATS`, and give the report. A failure changes no file."""
    encode, output = format_module(format).encode, Path(output)
    if output.is_dir():
        raise UserError(f"{output} is a folder. Name a file, such as {output / 'model'}.{format}.")
    content, report = encode(run, **options)
    with atomic(output) as draft:
        draft.write_bytes(content)
    return report


def format_module(format: str) -> ModuleType:
    """Imported only now, since each format needs other libraries."""
    if format not in FORMATS:
        raise UserError(f"There is no export format {format}. {suggest(format, FORMATS)}")
    return importlib.import_module(f"{__name__}.{format}")
