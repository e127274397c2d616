"""The training augmentation: the small functions of this package, joined as a config says."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cifar_jax.config.settings import check
from cifar_jax.errors import UserError
from cifar_jax.transforms import colour, geometry, mixing
from cifar_jax.transforms.trivial import trivial_augment
from cifar_jax.transforms.views import take_windows, view_set


class Draw(NamedTuple):
    """Where a batch stands in its run."""

    view: jax.Array  # int32 [N]: which of the training views each row shows
    index: jax.Array  # type: ignore[assignment]  # int32 [N]: each image's number in the set
    epoch: jax.Array  # int32 []
    mask: jax.Array  # bool [N]: the real rows, which come before any padding
    batch_key: jax.Array  # new at each step, the same on all devices
    run_key: jax.Array  # the same throughout the run


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment.*` config keys, as a function of a batch. Options that are off cost nothing.

    Attributes:
        crop: The side of the net's input; 0 for the whole image.
        random_crop: Crop anywhere, rather than at the centre.
        pad: How many pixels further the crop may move, past the image's edge.
        pad_mode: What it finds there: "reflect" or "zero".
        views: The set of windows that `Draw.view` chooses from.
        flip: "none", "random", or "alternating": an image's flip changes with every epoch.
        per_batch: One crop offset and one flip for the whole batch, over all devices.
        flip_vertical: Flip half of the images upside down.
        rotate: Turn by a random number of quarter turns.
        zoom: Enlarge the centre of half of the images; the least fraction of the side kept.
        hue: The largest shift of hue, in turns.
        saturation: The range of the factor on saturation.
        brightness: The most that is added to or taken from pixels in [0, 1].
        contrast: The range of the factor on contrast.
        probability: The chance, drawn for each, of the vertical flip, turn, zoom and colour.
        trivial: TrivialAugment, before all else.
        cutout: The side of a grey square, in pixels of the crop.
        mixup: Mixup's alpha; 0 for none.
        cutmix: CutMix's alpha; 0 for none. With both, each batch gets one of the two.
    """

    crop: int = 0
    random_crop: bool = False
    pad: int = 0
    pad_mode: str = "reflect"
    views: str = "plain"
    flip: str = "none"
    per_batch: bool = False
    flip_vertical: bool = False
    rotate: bool = False
    zoom: float = 1.0
    hue: float = 0.0
    saturation: tuple[float, float] = (1.0, 1.0)
    brightness: float = 0.0
    contrast: tuple[float, float] = (1.0, 1.0)
    probability: float = 1.0
    trivial: bool = False
    cutout: int = 0
    mixup: float = 0.0
    cutmix: float = 0.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, list):  # JSON gives lists, which do not hash
                object.__setattr__(self, name, tuple(value))
            check(f"augment.{name}", getattr(self, name))

    def __call__(
        self, key: jax.Array, images: jax.Array, targets: jax.Array, *, draw: Draw, size: int
    ) -> tuple[jax.Array, jax.Array]:
        """Augments uint8 [N, S, S, 3] and float32 targets [N, classes].

        Returns float32 [N, size, size, 3], about [0, 1], and the targets after any mixing.
        A `size` below the crop's side shrinks the crop, for progressive resizing.
        """
        if images.dtype != jnp.uint8:
            raise UserError(f"Augmentation takes uint8 pixels, not {images.dtype}.")
        count, image_size = images.shape[:2]
        crop = self.crop or image_size
        if self.cutout >= crop:
            raise UserError(
                f"augment.cutout={self.cutout} would hide all of a {crop}x{crop} image. Lower it."
            )
        keys = iter(jax.random.split(key, 13))
        window_key, choice_key = jax.random.split(draw.batch_key)

        def sometimes(changed: jax.Array, unchanged: jax.Array) -> jax.Array:
            if self.probability == 1 or changed is unchanged:
                return changed
            shape = (count, *[1] * (changed.ndim - 1))
            chosen = jax.random.bernoulli(next(keys), self.probability, shape)
            return jnp.where(chosen, changed, unchanged)

        if self.trivial:
            images = trivial_augment(next(keys), images)

        # Crop, flip, zoom and resize are one window, so the pixels are resampled once.
        windows = self._windows(window_key if self.per_batch else next(keys), draw, image_size)
        if self.zoom < 1:
            windows = sometimes(geometry.zoom_windows(next(keys), windows, self.zoom), windows)
        x = take_windows(images, windows, size=size, pad_mode=self.pad_mode) / 255

        if self.flip_vertical:
            x = sometimes(geometry.random_flip(next(keys), x, vertical=True), x)
        if self.rotate:
            x = sometimes(geometry.random_quarter_turn(next(keys), x), x)
        changed = x
        if self.hue or self.saturation != (1, 1):
            changed = colour.random_hue_saturation(
                next(keys), changed, hue=self.hue, saturation=self.saturation
            )
        if self.brightness or self.contrast != (1, 1):
            changed = colour.random_brightness_contrast(
                next(keys), changed, brightness=self.brightness, contrast=self.contrast
            )
        x = sometimes(changed, x)

        if self.cutout:
            x = mixing.cutout(next(keys), x, side=round(self.cutout * size / crop))
        if self.mixup or self.cutmix:
            cut = jax.random.bernoulli(choice_key) if self.mixup and self.cutmix else not self.mixup
            alpha = jnp.where(cut, self.cutmix, self.mixup)
            x, targets = mixing.mix(next(keys), x, targets, alpha=alpha, cut=cut, mask=draw.mask)
        return x, targets

    def _windows(self, key: jax.Array, draw: Draw, image_size: int) -> jax.Array:
        """Each row's view, moved and flipped: int32 [N, 4]."""
        views = view_set(self.views, image_size=image_size, crop=self.crop)
        windows = jnp.asarray(views.windows)[draw.view]
        draws = jax.random.uniform(key, (1 if self.per_batch else len(windows), 3))
        if self.random_crop or self.pad:
            over = image_size if self.random_crop else 0
            windows = geometry.move_windows(draws[:, :2], windows, pad=self.pad, over=over)
        if self.flip == "none":
            return windows
        if self.flip == "random":
            flips = draws[:, 2] < 0.5
        else:
            # An image's first flip is a coin tied to its number; per batch, all share one coin.
            index = jnp.zeros(1, jnp.int32) if self.per_batch else draw.index
            first = jax.vmap(lambda i: jax.random.bernoulli(jax.random.fold_in(draw.run_key, i)))
            flips = first(index) ^ (draw.epoch % 2 == 1)
        return windows.at[:, 3].set(windows[:, 3] ^ flips)
