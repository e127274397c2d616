"""Images at the size that a page shows them."""

import io

import numpy as np
from PIL import Image

TILE = 128  # pixels
GAP = 6


def enlarge(image: np.ndarray) -> np.ndarray:
    """uint8 [S, S, 3] at a tile's size. Small images keep their sharp pixels."""
    method = Image.Resampling.NEAREST if len(image) <= TILE // 2 else Image.Resampling.BICUBIC
    return np.asarray(Image.fromarray(image).resize((TILE, TILE), method))


def strip_png(images: np.ndarray) -> bytes:
    """uint8 [N, S, S, 3] as tiles side by side."""
    gap = np.full((TILE, GAP, 3), 255, np.uint8)
    strip = np.hstack([part for image in images for part in (gap, enlarge(image))][1:])
    out = io.BytesIO()
    Image.fromarray(strip).save(out, "png")
    return out.getvalue()
