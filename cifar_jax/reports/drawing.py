"""What all figures share. They are drawn without pyplot, so none is left open or shown."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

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
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


def styled() -> Any:
    """Decorates a drawing function: our style holds inside, and the user's own again after."""
    return matplotlib.style.context(_STYLE, after_reset=True)


def figure_bytes(figure: Figure, *, fit: bool = False, kind: str = "png") -> bytes:
    """With `fit`, the margins grow or shrink to what is drawn, at the cost of a second pass."""
    out = io.BytesIO()
    figure.savefig(out, format=kind, dpi=DPI, bbox_inches="tight" if fit else None)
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
    half = LONGEST_LABEL // 2
    short = [f"{n[:half]}…{n[1 - half :]}" if len(n) > LONGEST_LABEL else n for n in names]
    return [name if drawable(name) == name else f"#{number}" for number, name in enumerate(short)]


def drawable(text: str) -> str:
    """The text with a question mark for each letter that the font lacks."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    return "".join(letter if font.get_char_index(ord(letter)) else "?" for letter in text)
