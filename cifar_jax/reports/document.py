"""One self-contained HTML page, with a copy of each of its figures in a folder."""

import base64
import dataclasses
import re
from pathlib import Path
from typing import Any

import jinja2

from cifar_jax.config.settings import SETTINGS
from cifar_jax.files import atomic
from cifar_jax.runs.folder import RunFolder

MISSING = "\N{EN DASH}"
_OUR_FIGURES = re.compile(
    r"((confusion|reliability)-(train|val|test|unseen)|(confusion|tsne)-epoch-\d+"
    r"|(mistake|occlusion)-\d\d|inputs-(original|augmented-\d|preprocessed))\.png"
)


@dataclasses.dataclass
class Document:
    path: Path
    figure_folder: Path
    figures: dict[str, bytes] = dataclasses.field(default_factory=dict)

    @classmethod
    def at(cls, output: Path) -> "Document":
        """A page outside a run folder, with its figures in a folder named after it."""
        return cls(output, output.with_name(f"{output.stem}_figures"))

    @classmethod
    def of(cls, run: RunFolder, output: Path | None = None) -> "Document":
        """The run's own page, unless `output` names another."""
        own = run.path / "report.html"
        if output is None or Path(output).resolve() == own.resolve():
            return cls(own, run.path / "figures")
        return cls.at(Path(output))

    def add(self, name: str, png: bytes) -> str:
        """Keep a figure, and return the address under which the page holds it."""
        self.figures[f"{name}.png"] = png
        return inline(png)

    def write(self, template: str, **content: Any) -> None:
        """The page comes last, so a page that exists has all its figures."""
        page = render(template, **content)
        for path in self.figure_folder.glob("*.png"):
            # Those of an earlier report may show other weights. The user's own files stay.
            if _OUR_FIGURES.fullmatch(path.name) and path.name not in self.figures:
                path.unlink()
        files = {self.figure_folder / name: png for name, png in self.figures.items()}
        for path, data in {**files, self.path: page}.items():
            write_bytes(path, data)


def inline(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def render(template: str, **content: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, number=number, duration=duration, setting=setting)
    environment.globals.update(is_default=is_default)
    page = environment.get_template(template).render(content)
    return page.encode(errors="replace")  # a file's name may not be Unicode


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)


def is_default(key: str, value: Any) -> bool:
    return key in SETTINGS and value == SETTINGS[key].default


def setting(value: Any) -> str:
    return '""' if value == "" else f"{value:.6g}" if isinstance(value, float) else str(value)


def percent(value: float | None, digits: int = 2) -> str:
    return MISSING if value is None else f"{value:.{digits}%}"


def number(value: float | None) -> str:
    return MISSING if value is None else f"{round(value, 1):,}".removesuffix(".0")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    unit, length = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{seconds / length:.1f} {unit}"
