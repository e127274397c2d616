"""Windows of an image, and the named sets of them that predictions are averaged over.

A window is (top, left, side, mirror): a square, in pixels, and 1 to flip it left to right.
Importing this file does not import JAX, since an ONNX file is seen through views too.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cifar_jax.config.settings import check
from cifar_jax.errors import UserError

if TYPE_CHECKING:
    import jax
    from jax.typing import ArrayLike


class ViewSet(NamedTuple):
    windows: np.ndarray  # int32 [V, 4]; the first is always the centre crop
    weights: np.ndarray  # float32 [V], summing to 1


def view_set(name: str, *, image_size: int, crop: int = 0, mirrored: bool = True) -> ViewSet:
    """The windows of a named set, for a net whose input side is `crop` (0: the whole image).

    plain: the centre crop. mirror: that and its mirror image. The others are mirrored too:
    shifts: the centre crop, at twice the weight of its two diagonal shifts by a pixel.
    crops18: a 3x3 grid of crops. crops36: also a grid whose side is halfway to the image's.
    With `mirrored=False`, the mirror images are left out.
    """
    check("predict.views", name)
    if not 0 <= crop <= image_size:
        raise UserError(
            f"augment.crop={crop} does not fit in images of {image_size}x{image_size}. "
            "Lower it, or raise data.image_size."
        )
    crop = crop or image_size

    def grid(side: int) -> list[tuple[int, int, int]]:
        step = (image_size - side) // 2
        offsets = (step, 0, 2 * step)
        return [(top, left, side) for top in offsets for left in offsets]

    centre = (image_size - crop) // 2
    squares = {
        "shifts": [(centre + shift, centre + shift, crop) for shift in (0, -1, 1)],
        "crops18": grid(crop),
        "crops36": grid(crop) + grid((image_size + crop) // 2),
    }.get(name, [(centre, centre, crop)])
    squares = list(dict.fromkeys(squares))  # a grid has no room where the crop is the image
    mirrors = (0, 1) if mirrored and name != "plain" else (0,)
    windows = np.array([(*square, mirror) for square in squares for mirror in mirrors], np.int32)
    weights = np.ones(len(windows), np.float32)
    if name == "shifts":
        weights[: len(mirrors)] = 2
    return ViewSet(windows, weights / weights.sum())


def take_windows(
    images: "ArrayLike", windows: "ArrayLike", *, size: int, pad_mode: str = "reflect"
) -> "jax.Array":
    """Cuts a window from each image and resizes it: [N, H, W, C] to float32 [N, size, size, C].

    Resizing is bilinear, with half-pixel centres and no antialiasing.

    Args:
        images: Pixels of any type and range.
        windows: [N, 4], or [4] for the same in every image. Fractions of a pixel are allowed.
        size: The side of the result.
        pad_mode: What lies outside the image: "reflect" (its edge is not repeated) or "zero".
    """
    from cifar_jax.transforms.resampling import resample_windows

    check("augment.pad_mode", pad_mode)
    return resample_windows(images, windows, size, pad_mode)


def centre_window(pixels: np.ndarray, window: np.ndarray, crop: int) -> np.ndarray:
    """uint8 [N, S, S, 3], moved so that its centre crop of side `crop` shows the window.

    This is how a model that cuts its own centre crop is shown another view. The result is that of
    `take_windows`, rounded to whole values where the window is resized.
    """
    top, left, side, mirror = map(int, window)
    size = pixels.shape[1]
    margin = (size - crop) // 2
    if (top, left, side, mirror) == (margin, margin, crop, 0):
        return pixels
    centres = np.arange(size) - margin + 0.5
    for axis, start, places in (
        (1, top, centres),
        (2, left, crop - centres if mirror else centres),
    ):
        position = start + np.clip(places * side / crop - 0.5, 0, side - 1)
        position = size - 1 - abs(size - 1 - abs(position))  # reflected at both edges
        before, share = np.divmod(position, 1)
        first = pixels.take(before.astype(int), axis)
        if share.any():
            second = pixels.take(before.astype(int) + 1, axis, mode="clip")
            share = share.astype(np.float32).reshape(-1, *[1] * (3 - axis))
            first = first * (1 - share) + second * share
        pixels = first
    return pixels if side == crop else np.rint(pixels).astype(np.uint8)
