"""Know a picture by its pixels, whatever its name or container.

Runs store these numbers, so the recipe must never change. At 64 bits, the chance that any two of
a million pictures share a hash is 3 in 100 million.
"""

import hashlib

import numpy as np


def hash_pixels(pixels: np.ndarray) -> int:
    """Of one image at its own size: uint8 or float32, [H,W,1] or [H,W,3]."""
    if pixels.dtype != np.uint8 and np.array_equal(pixels, np.rint(pixels).clip(0, 255)):
        pixels = pixels.astype(np.uint8)  # An 8-bit picture that was saved with more bits.
    if pixels.shape[2] == 1:
        pixels = pixels.repeat(3, axis=2)
    digest = hashlib.sha256(b"%d,%d," % pixels.shape[:2])
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8])


def hash_images(images: np.ndarray) -> np.ndarray:
    """uint8 [N,H,W,3] to uint64 [N]."""
    return np.fromiter(map(hash_pixels, images), np.uint64, len(images))


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8])
