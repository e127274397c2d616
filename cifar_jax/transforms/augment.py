"""The training augmentation: the small functions of this package, joined as a config says.

To add one, write a function of `(key, images)` whose keyword-only arguments are its `augment.*`
settings, and list it in `PIXEL_OPERATIONS`. It runs whenever one of those is off its default.
"""

import functools
import inspect
import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cifar_jax.config.fields import plain
from cifar_jax.config.settings import SETTINGS, check
from cifar_jax.errors import UserError, suggest
from cifar_jax.ops.backend import unfused
from cifar_jax.transforms import colour, geometry, mixing
from cifar_jax.transforms.trivial import trivial_augment
from cifar_jax.transforms.views import take_windows, view_set

Custom = Callable[[jax.Array, jax.Array], jax.Array]
DEFAULTS = {
    key.removeprefix("augment."): setting.default
    for key, setting in SETTINGS.items()
    if key.startswith("augment.") and key != "augment.custom"
}


class Draw(NamedTuple):
    """Where a batch stands in its run."""

    view: jax.Array  # int32 [N]: which of the training views each row shows
    index: jax.Array  # type: ignore[assignment]  # int32 [N]: each image's number in the set
    epoch: jax.Array  # int32 []
    mask: jax.Array  # bool [N]: the real rows, which come before any padding
    batch_key: jax.Array  # new at each step, the same on all devices
    run_key: jax.Array  # the same throughout the run


def named_key(key: jax.Array, name: str) -> jax.Array:
    """An operation's own key, so that turning one on leaves the others' draws as they were."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def turn_over(key: jax.Array, images: jax.Array, *, flip_vertical: bool) -> jax.Array:
    return geometry.random_flip(key, images, vertical=flip_vertical)


def turn(key: jax.Array, images: jax.Array, *, rotate: bool) -> jax.Array:
    return geometry.random_quarter_turn(key, images)


def recolour(
    key: jax.Array,
    images: jax.Array,
    *,
    hue: float,
    saturation: colour.Range,
    brightness: float,
    contrast: colour.Range,
) -> jax.Array:
    hue_key, brightness_key = jax.random.split(key)
    if hue or saturation != (1, 1):
        images = colour.random_hue_saturation(hue_key, images, hue=hue, saturation=saturation)
    return colour.random_brightness_contrast(
        brightness_key, images, brightness=brightness, contrast=contrast
    )


# On float32 [N, size, size, 3] in [0, 1], in this order, each with the chance augment.probability.
PIXEL_OPERATIONS: tuple[Callable[..., jax.Array], ...] = (turn_over, turn, recolour)


class Augmentation:
    """The `augment.*` settings as a function of a batch. Options that are off cost nothing.

    The keywords are those of docs/config.md. `custom` is a function of a key and floats in
    [0, 1] that comes after all else. Equal options give equal objects, so it can be a static
    argument of `jit`.
    """

    def __init__(self, *, custom: Custom | str = "", **options: Any) -> None:
        for name, value in options.items():
            if name not in DEFAULTS:
                raise UserError(f"There is no setting augment.{name}. {suggest(name, DEFAULTS)}")
            check(f"augment.{name}", plain(value))
        self.options = types.SimpleNamespace(**DEFAULTS | {k: plain(v) for k, v in options.items()})
        # A run's settings only name a custom function, and reading a run imports no code.
        self.custom = custom if callable(custom) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Augmentation) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self.options).values()))

    def __call__(
        self, key: jax.Array, images: jax.Array, targets: jax.Array, *, draw: Draw, size: int
    ) -> tuple[jax.Array, jax.Array]:
        """Augments uint8 [N, S, S, 3] and float32 targets [N, classes].

        Returns float32 [N, size, size, 3], about [0, 1], and the targets after any mixing.
        A `size` below the crop's side shrinks the crop, for progressive resizing.
        """
        options, crop = self.options, self.options.crop or images.shape[1]
        if images.dtype != jnp.uint8:
            raise UserError(f"Augmentation takes uint8 pixels, not {images.dtype}.")
        if options.cutout >= crop:
            raise UserError(
                f"augment.cutout={options.cutout} hides all of a {crop}x{crop} image. Lower it."
            )

        if options.trivial:
            images = trivial_augment(named_key(key, "trivial"), images)
        # Crop, flip, zoom and resize are one window, so the pixels are resampled once.
        windows = self._windows(key, draw, images.shape[1])
        x = take_windows(images, windows, size=size, pad_mode=options.pad_mode) / 255
        for operation in PIXEL_OPERATIONS:
            own = {
                name: vars(options)[name] for name in inspect.getfullargspec(operation).kwonlyargs
            }
            if any(value != DEFAULTS[name] for name, value in own.items()):
                # Fused with the resampling, each use of a pixel would gather it again.
                change = functools.partial(self._sometimes, operation, **own)
                x = unfused(change, named_key(key, operation.__name__), x)
        if options.cutout:
            x = mixing.cutout(named_key(key, "cutout"), x, side=round(options.cutout * size / crop))
        if options.mixup or options.cutmix:
            x, targets = self._mix(named_key(key, "mix"), x, targets, draw)
        if self.custom:
            x = self.custom(named_key(key, "custom"), x.clip(0, 1))
        return x, targets

    def _sometimes(
        self, operation: Callable[..., jax.Array], key: jax.Array, x: jax.Array, **options: Any
    ) -> jax.Array:
        changed = operation(key, x, **options)
        if self.options.probability == 1:
            return changed
        shape = (len(x), *[1] * (x.ndim - 1))
        chosen = jax.random.bernoulli(named_key(key, "chance"), self.options.probability, shape)
        return jnp.where(chosen, changed, x)

    def _windows(self, key: jax.Array, draw: Draw, image_size: int) -> jax.Array:
        """Each row's view, moved, flipped and zoomed: [N, 4]."""
        options = self.options
        views = view_set(options.views, image_size=image_size, crop=options.crop)
        windows = jnp.asarray(views.windows)[draw.view]
        window_key = named_key(draw.batch_key if options.per_batch else key, "window")
        draws = jax.random.uniform(window_key, (1 if options.per_batch else len(windows), 3))
        if options.random_crop or options.pad:
            over = image_size if options.random_crop else 0
            windows = geometry.move_windows(draws[:, :2], windows, pad=options.pad, over=over)
        if options.flip != "none":
            flips = draws[:, 2] < 0.5 if options.flip == "random" else self._alternate(draw)
            windows = windows.at[:, 3].set(windows[:, 3] ^ flips)
        if options.resized_crop < 1:
            crop_key = named_key(key, "resized_crop")
            windows = geometry.shrink_windows(crop_key, windows, options.resized_crop)
        if options.zoom < 1:
            zoom_key = named_key(key, "zoom")
            windows = self._sometimes(geometry.zoom_windows, zoom_key, windows, least=options.zoom)
        return windows

    def _alternate(self, draw: Draw) -> jax.Array:
        """An image's first flip is a coin tied to its number; per batch, all share one coin."""
        index = jnp.zeros(1, jnp.int32) if self.options.per_batch else draw.index
        first = jax.vmap(lambda i: jax.random.bernoulli(jax.random.fold_in(draw.run_key, i)))
        return first(index) ^ (draw.epoch % 2 == 1)

    def _mix(
        self, key: jax.Array, images: jax.Array, targets: jax.Array, draw: Draw
    ) -> tuple[jax.Array, jax.Array]:
        """Mixup or CutMix. With both, each batch gets one of the two."""
        mixup, cutmix = self.options.mixup, self.options.cutmix
        coin = jax.random.bernoulli(named_key(draw.batch_key, "mix"))
        cut = coin if mixup and cutmix else not mixup
        alpha = jnp.where(cut, cutmix, mixup)
        return mixing.mix(key, images, targets, alpha=alpha, cut=cut, mask=draw.mask)
