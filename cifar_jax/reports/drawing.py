"""What all figures share. They are drawn without pyplot, so none is left open or shown."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

DPI = 130
LONGEST_LABEL = 26
_STYLE = {
    "text.parse_math": False,  # a class may be named $x^$
    "font.size": 9,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # saves measuring every label to place the title
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def styled() -> Any:
    """Decorates a drawing function: our style holds inside, and the user's own again after."""
    return matplotlib.style.context(_STYLE, after_reset=True)


def figure_png(figure: Figure, *, fit: bool = False) -> bytes:
    """With `fit`, the margins grow or shrink to what is drawn, at the cost of a second pass."""
    out = io.BytesIO()
    figure.savefig(out, dpi=DPI, bbox_inches="tight" if fit else None)
    return out.getvalue()


def pixels_png(pixels: np.ndarray) -> bytes:
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "png")
    return out.getvalue()


def colours(count: int) -> list[Any]:
    """Ten that are easy to tell apart; past those, hues that leap between neighbours."""
    if count <= 10:
        return list(matplotlib.colormaps["tab10"](np.arange(count)))
    number = np.arange(count)
    hsv = [number * 0.618 % 1, np.full(count, 0.8), 0.85 - 0.15 * (number % 3)]
    return list(matplotlib.colors.hsv_to_rgb(np.stack(hsv, -1)))


def class_labels(names: Sequence[str]) -> list[str]:
    """Names short enough for a figure. One that the font cannot draw becomes its number."""
    return [drawable(name) or f"#{number}" for number, name in enumerate(names)]


def drawable(text: str, longest: int = LONGEST_LABEL) -> str:
    """The text with any excess cut from its middle, or nothing if the font lacks a letter."""
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    return text if all(font.get_char_index(ord(letter)) for letter in text) else ""
