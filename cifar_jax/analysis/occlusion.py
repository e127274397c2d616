"""Find the parts of an image that a net relies on, by hiding one patch at a time.

The method and its constants are those of jonhoo/periscope. Lengths are given for its 128x128
images, and scale with the side. See docs/occlusion.md.
"""

import numpy as np
from scipy import ndimage

from cifar_jax.inference.backend import Backend, chunk_size, chunks, plain

REFERENCE_SIDE = 128
GRID = 16
PATCH_SIDE = 23
PATCH_FRAME = 2  # the patch's rim, which gets no noise
MASK_SIGMA = 7
BACKGROUND_SIGMA = 12


def patch_grid(size: int) -> tuple[np.ndarray, int]:
    """Where patches start along either axis, [G], and their side. G is 16 if so many fit."""
    side = max(round(PATCH_SIDE * size / REFERENCE_SIDE), 1)
    return np.unique(np.linspace(0, size - side, GRID).round().astype(int)), side


def probes(pixels: np.ndarray) -> np.ndarray:
    """uint8 [N, S, S, 3] to [N, G, G, S, S, 3]: copies that each have one patch replaced.

    A patch gets the colour farthest from its mean, (mean + 0.5) mod 1, and fixed noise inside.
    """
    count, size = pixels.shape[:2]
    starts, side = patch_grid(size)
    frame = round(PATCH_FRAME * size / REFERENCE_SIDE)
    noise = np.random.RandomState(0).standard_normal((side - 2 * frame, side - 2 * frame, 3))
    shift = 0.5 + np.pad(noise, [(frame, frame), (frame, frame), (0, 0)])
    copies = np.empty((count, len(starts), len(starts), size, size, 3), np.uint8)
    copies[:] = pixels[:, None, None]
    for row, top in enumerate(starts):
        for column, left in enumerate(starts):
            patch = copies[:, row, column, top : top + side, left : left + side]
            patch[:] = np.rint((patch.mean((1, 2), keepdims=True) / 255 + shift) % 1 * 255)
    return copies


def detect(net: Backend, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The probability of each image's `classes` [N, K] with each patch hidden: [N, K, G, G]."""
    grid = len(patch_grid(pixels.shape[1])[0])
    found = np.empty((*classes.shape, grid, grid), np.float32)
    for rows in chunks(len(pixels), images_per_chunk(pixels.shape[1], len(net.class_names))):
        hidden = probes(pixels[rows]).reshape(-1, *pixels.shape[1:])
        answers = plain(net, hidden).reshape(len(rows), grid, grid, -1)
        found[rows] = answers[np.arange(len(rows))[:, None], :, :, classes[rows]]
    return found


def masks(probabilities: np.ndarray, size: int) -> np.ndarray:
    """`detect`'s [..., G, G] to [..., size, size] in [0, 1]: 1 where hiding hurt the class."""
    probabilities = probabilities.astype(np.float64)
    mean = probabilities.mean((-2, -1), keepdims=True)
    deviation = probabilities.std((-2, -1), keepdims=True)
    scores = np.clip((mean + deviation - probabilities) / (2 * deviation + 1e-6), 0, 1)
    starts, side = patch_grid(size)
    offsets = np.arange(size)[:, None] - starts
    covers = ((offsets >= 0) & (offsets < side)).astype(float)  # [pixel, patch], along one axis
    counts = np.outer(covers.sum(1), covers.sum(1))
    per_pixel = covers @ scores @ covers.T / (counts + 0.01)
    return np.clip((_blur(per_pixel, MASK_SIGMA, axes=(-2, -1)) - 0.4) / 0.2, 0, 1)


def focus(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """uint8 [N, S, S, 3], left sharp where `mask` [N, S, S] is 1 and blurred where it is 0."""
    blurred = _blur(pixels.astype(np.float32), BACKGROUND_SIGMA, axes=(1, 2))
    return np.rint(blurred + mask[..., None] * (pixels - blurred)).astype(np.uint8)


def images_per_chunk(size: int, classes: int) -> int:
    """How many images' probes, and the answers to them, to hold in memory at once."""
    return max(chunk_size(size, classes) // len(patch_grid(size)[0]) ** 2, 1)


def _blur(array: np.ndarray, sigma: float, *, axes: tuple[int, int]) -> np.ndarray:
    scaled = sigma * array.shape[axes[0]] / REFERENCE_SIDE
    return ndimage.gaussian_filter(array, scaled, mode="nearest", axes=axes)
