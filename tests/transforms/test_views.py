from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

from cifar_jax.config.settings import VIEWS
from cifar_jax.errors import UserError
from cifar_jax.transforms.views import centre_window, take_windows, view_set

IMAGE = np.random.default_rng(0).random((32, 32, 3), np.float32)


def reference(image, window, size, pad_mode="reflect"):
    """Pads, crops, mirrors, then resizes one axis at a time with `np.interp`."""
    top, left, side, mirror = window
    pad = len(image)
    mode = {"reflect": "reflect", "zero": "constant"}[pad_mode]
    padded = np.pad(image, ((pad, pad), (pad, pad), (0, 0)), mode)
    crop = padded[top + pad : top + pad + side, left + pad : left + pad + side]
    crop = crop[:, ::-1] if mirror else crop
    positions = (np.arange(size) + 0.5) * side / size - 0.5
    matrix = np.stack([np.interp(positions, np.arange(side), unit) for unit in np.eye(side)])
    return np.einsum("hy,hwc,wx->yxc", matrix, crop, matrix, optimize=True)


def take(windows, size, image=IMAGE, **options):
    images = np.broadcast_to(image, (len(windows), *image.shape))
    return np.asarray(jax.jit(partial(take_windows, size=size, **options))(images, windows))


@pytest.mark.parametrize("platform", ["default", "tpu"])
@pytest.mark.parametrize("pad_mode", ["reflect", "zero"])
def test_windows_match_numpy(pad_mode, platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, **ways: ways[platform](*a))
    windows = np.random.default_rng(1).integers((-9, -9, 1, 0), (20, 20, 40, 2), (30, 4))
    expected = [reference(IMAGE, window, 24, pad_mode) for window in windows]
    np.testing.assert_allclose(take(windows, 24, pad_mode=pad_mode), expected, atol=1e-5)


def test_one_window_for_all_equals_the_same_window_for_each():
    shared = jax.jit(partial(take_windows, size=24))
    crops = [[top, left, 24, mirror] for top in (-1, 0, 8, 9) for left, mirror in ((3, 0), (8, 1))]
    windows = np.array([*crops, [0, 9, 24, 0], [2.5, 2, 24, 0], [2, 2, 28, 1]])
    actual = [shared(IMAGE[None], window)[0] for window in windows]
    np.testing.assert_allclose(actual, take(windows, 24), atol=1e-6)


def test_a_crop_without_resizing_is_exact():
    pixels = (IMAGE * 255).astype(np.uint8)
    crops = take(np.array([[3, 5, 21, 0], [3, 5, 21, 1]]), 21, pixels)
    assert crops.dtype == np.float32
    np.testing.assert_array_equal(crops, [pixels[3:24, 5:26], pixels[3:24, 25:4:-1]])


@pytest.mark.parametrize("side", [1, 41, 117])
def test_whole_windows_are_exact_at_awkward_sizes(side):
    image = np.random.default_rng(2).random((side, side, 1), np.float32)
    np.testing.assert_array_equal(take(np.array([[0, 0, side, 0]]), side, image)[0], image)


def test_enlarging_matches_pillow():
    channel = Image.fromarray(IMAGE[..., 0]).crop((5, 3, 25, 23))
    expected = channel.resize((32, 32), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(take(np.array([[3, 5, 20, 0]]), 32)[0, ..., 0], expected, atol=1e-5)


def grid(offsets, side):
    return {(top, left, side, m) for top in offsets for left in offsets for m in (0, 1)}


def windows_of(name, **sizes):
    return sorted(map(tuple, view_set(name, **sizes).windows.tolist()))


def test_the_sets_are_the_published_ones():
    assert windows_of("plain", image_size=128, crop=117) == [(5, 5, 117, 0)]
    assert windows_of("mirror", image_size=32) == [(0, 0, 32, 0), (0, 0, 32, 1)]
    assert windows_of("crops18", image_size=128, crop=117) == sorted(grid((0, 5, 10), 117))
    assert windows_of("crops36", image_size=32, crop=24) == sorted(
        grid((0, 4, 8), 24) | grid((0, 2, 4), 28)
    )
    shifts = view_set("shifts", image_size=32)
    assert dict(zip(map(tuple, shifts.windows.tolist()), shifts.weights, strict=True)) == {
        (shift, shift, 32, mirror): 1 / 8 if shift else 1 / 4
        for shift in (-1, 0, 1)
        for mirror in (0, 1)
    }


@pytest.mark.parametrize("name", VIEWS)
def test_every_set_starts_with_the_centre_and_weighs_one(name):
    views = view_set(name, image_size=32, crop=25)
    assert views.windows[0].tolist() == [3, 3, 25, 0]
    assert views.weights.sum() == pytest.approx(1)


def test_mistakes_name_the_remedy():
    with pytest.raises(UserError, match="Did you mean mirror"):
        view_set("miror", image_size=32)
    with pytest.raises(UserError, match=r"data\.image_size"):
        view_set("plain", image_size=32, crop=117)
    with pytest.raises(UserError, match="Did you mean zero"):
        take_windows(IMAGE[None], [0, 0, 32, 0], size=32, pad_mode="zeros")


def test_a_set_without_mirrors_keeps_its_proportions():
    views = view_set("shifts", image_size=32, mirrored=False)
    assert views.windows.tolist() == [[shift, shift, 32, 0] for shift in (0, -1, 1)]
    assert views.weights.tolist() == [0.5, 0.25, 0.25]


@pytest.mark.parametrize(("name", "crop"), [("shifts", 32), ("shifts", 25), ("crops36", 23)])
def test_centring_a_window_shows_what_cutting_it_would(name, crop):
    pixels, margin = (IMAGE * 255).astype(np.uint8), (32 - crop) // 2
    for window in view_set(name, image_size=32, crop=crop).windows:
        moved = centre_window(pixels[None], window, crop)[0]
        assert (moved.dtype, moved.shape) == (np.uint8, pixels.shape)
        centre = moved[margin : margin + crop, margin : margin + crop]
        np.testing.assert_allclose(centre, reference(pixels, window, crop), atol=0.501)
