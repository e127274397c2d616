import colorsys
from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

from cifar_jax.errors import UserError
from cifar_jax.transforms import colour, geometry
from cifar_jax.transforms.augment import Augmentation, Draw

SIDE, COUNT = 8, 256
PIXELS = np.random.default_rng(0).integers(1, 256, (SIDE, SIDE, 3), np.uint8)
IMAGE = PIXELS / 255
COPIES = np.broadcast_to(PIXELS, (COUNT, SIDE, SIDE, 3))
EVERYTHING = Augmentation(
    crop=6,
    random_crop=True,
    pad=1,
    views="crops36",
    flip="alternating",
    flip_vertical=True,
    rotate=True,
    zoom=0.8,
    resized_crop=0.5,
    hue=0.1,
    saturation=(0.5, 1.5),
    brightness=0.1,
    contrast=(0.5, 1.5),
    probability=0.5,
    trivial=True,
    cutout=2,
    mixup=1.0,
    cutmix=1.0,
)


def apply(augmentation, size, images, seed=0, step=0, epoch=0, real=COUNT, view=0, first=0):
    rows = jax.numpy.arange(images.shape[0])
    key = jax.random.key
    draw = Draw(rows * 0 + view, rows + first, epoch, rows < real, key(1000 + step), key(2000))
    return augmentation(key(seed), images, jax.numpy.eye(len(rows)), draw=draw, size=size)


jitted = jax.jit(apply, static_argnums=(0, 1))


def augment(options, images=COPIES, size=SIDE, **draw):
    defaults = {"seed": 0, "step": 0, "epoch": 0, "real": COUNT, "view": 0, "first": 0}
    return jax.device_get(jitted(Augmentation(**options), size, images, **defaults | draw))


def identify(images, candidates):
    """Which candidate each image is. Fails if it is none of them."""
    errors = abs(np.asarray(images)[:, None] - np.array(candidates)).max(axis=(2, 3, 4))
    assert errors.min(axis=1).max() < 1e-6
    return errors.argmin(axis=1)


def crops(size, pad=0, mode="reflect", mirrors=(1,)):
    padded = np.pad(IMAGE, ((pad, pad), (pad, pad), (0, 0)), mode)
    offsets = range(len(padded) - size + 1)
    squares = [padded[y : y + size, x : x + size] for y in offsets for x in offsets]
    return [square[:, ::step] for square in squares for step in mirrors]


def test_the_default_only_scales_and_draws_nothing():
    images, targets = augment({})
    np.testing.assert_allclose(images, COPIES / 255, atol=1e-7)
    np.testing.assert_array_equal(targets, np.eye(COUNT))
    assert "threefry" not in jitted.lower(Augmentation(), SIDE, COPIES).as_text()


@pytest.mark.parametrize(
    ("options", "candidates"),
    [
        ({"pad": 1, "flip": "random"}, crops(8, 1, mirrors=(1, -1))),
        ({"pad": 2, "pad_mode": "zero"}, crops(8, 2, "constant")),
        ({"crop": 5, "random_crop": True}, crops(5)),
        ({"flip_vertical": True}, [IMAGE, IMAGE[::-1]]),
        ({"rotate": True}, [np.rot90(IMAGE, turns) for turns in range(4)]),
    ],
)
def test_copies_of_one_image_get_every_outcome_and_no_other(options, candidates):
    images, _ = augment(options, size=len(candidates[0]))
    assert set(identify(images, candidates)) == set(range(len(candidates)))


def test_crop_and_flip_work_alone():
    key, copies = jax.random.key(0), COPIES.astype(np.float32) / 255
    cropped = jax.jit(partial(geometry.random_crop, size=7, pad=1))(key, copies)
    assert len(set(identify(cropped, crops(7, 1)))) == 16
    flipped = jax.jit(geometry.random_flip)(key, copies)
    assert identify(flipped, [IMAGE, IMAGE[:, ::-1]]).mean() == pytest.approx(0.5, abs=0.1)


def test_per_batch_draws_once_for_all_devices_and_anew_each_step():
    options = {"crop": 6, "random_crop": True, "flip": "random", "per_batch": True}

    def outcomes(**draw):
        return set(identify(augment(options, COPIES[:8], 6, **draw)[0], crops(6, mirrors=(1, -1))))

    assert len(outcomes(seed=0) | outcomes(seed=1)) == 1
    assert len(set().union(*(outcomes(step=step) for step in range(150)))) == 18


def test_alternating_flips_follow_the_image_and_swap_each_epoch():
    def flips(**draw):
        return identify(augment({"flip": "alternating"}, **draw)[0], [IMAGE, IMAGE[:, ::-1]])

    first = flips()
    assert first.mean() == pytest.approx(0.5, abs=0.1)
    np.testing.assert_array_equal(flips(epoch=1, seed=1, step=1), 1 - first)
    np.testing.assert_array_equal(flips(epoch=2, seed=2, first=10)[:-10], first[10:])


def test_training_views_are_the_ones_asked_for():
    images, _ = augment({"crop": 6, "views": "crops18"}, COPIES[:18], 6, view=np.arange(18))
    assert sorted(identify(images, crops(6, mirrors=(1, -1)))) == list(range(18))


def test_a_smaller_size_resizes_the_crop_and_its_cutout():
    images, _ = augment({"cutout": 4}, size=4)
    hidden = (images == 0.5).all(axis=-1)
    assert (hidden.sum(axis=(1, 2)) == 4).all()
    halved = IMAGE.reshape(4, 2, 4, 2, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(images, np.where(hidden[..., None], 0.5, halved), atol=1e-6)


def test_cutout_lies_anywhere_wholly_inside():
    candidates = [IMAGE.copy() for _ in range(16)]
    for place, candidate in enumerate(candidates):
        candidate[place // 4 :, place % 4 :][:5, :5] = 0.5
    assert len(set(identify(augment({"cutout": 5})[0], candidates))) == 16


def test_zoom_matches_pillow_on_half_of_the_images():
    pixels = PIXELS.copy()
    pixels[..., 1] = 30 * np.arange(SIDE)  # the slope of this ramp tells the zoom
    images, _ = augment({"zoom": 0.6}, np.broadcast_to(pixels, COPIES.shape))
    alone = jax.jit(partial(geometry.random_zoom, least=0.6))(
        jax.random.key(0), images * 0 + pixels
    )
    for batch in (images * 255, np.asarray(alone)):
        fractions = (batch[:, 0, 5, 1] - batch[:, 0, 2, 1]) / 90
        assert (fractions > 0.9999).mean() == pytest.approx(0.5, abs=0.1)
        assert 0.6 <= fractions.min() < 0.62
        for image, fraction in zip(batch, fractions, strict=True):
            edge = max(0, SIDE * (1 - float(fraction)) / 2)
            expected = Image.fromarray(pixels[..., 0].astype(np.float32)).resize(
                (SIDE, SIDE), Image.Resampling.BILINEAR, (edge, edge, SIDE - edge, SIDE - edge)
            )
            # At the rim Pillow also reads beyond the box.
            np.testing.assert_allclose(
                image[1:-1, 1:-1, 0], np.asarray(expected)[1:-1, 1:-1], atol=0.01
            )


@pytest.mark.parametrize(("turn", "factor"), [(0, 1), (0.08, 0.6), (-0.3, 1.6), (0.5, 0)])
def test_hue_and_saturation_match_colorsys(turn, factor):
    pixels = np.concatenate([IMAGE.reshape(-1, 3), np.eye(3), 1 - np.eye(3), [[0] * 3, [0.4] * 3]])
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels]
    expected = [colorsys.hsv_to_rgb((h + turn) % 1, min(s * factor, 1), v) for h, s, v in hsv]
    adjust = jax.jit(colour.adjust_hue_saturation)
    result = adjust(pixels[None, None], turn=float(turn), factor=float(factor))
    np.testing.assert_allclose(result[0, 0], expected, atol=1e-5)


def assert_spans(values, low, high):
    margin = (high - low) / 20
    assert low - 1e-4 <= values.min() < low + margin
    assert high - margin < values.max() <= high + 1e-4


def test_hue_and_saturation_span_their_ranges():
    cyan = np.broadcast_to(np.uint8([100, 200, 200]), COPIES.shape)
    images, _ = augment({"hue": 0.08, "saturation": (0.6, 1.6)}, cyan)
    hue, saturation, _ = np.transpose([colorsys.rgb_to_hsv(*pixel) for pixel in images[:, 0, 0]])
    assert_spans(hue - 0.5, -0.08, 0.08)
    assert_spans(saturation / 0.5, 0.6, 1.6)


def test_brightness_and_contrast_match_numpy():
    images, _ = augment({"brightness": 0.05, "contrast": (0.7, 1.3)})
    mean = IMAGE.mean(axis=(0, 1))
    shifts = (images - IMAGE).mean(axis=(1, 2, 3), keepdims=True)
    factors = (images[..., :1].std(axis=(1, 2), keepdims=True)) / IMAGE[..., 0].std()
    np.testing.assert_allclose(images, (IMAGE - mean) * factors + mean + shifts, atol=1e-5)
    assert_spans(shifts, -0.05, 0.05)
    assert_spans(factors, 0.7, 1.3)


def test_probability_is_drawn_for_each_option():
    images, _ = augment({"brightness": 0.2, "zoom": 0.7, "rotate": True, "probability": 0.3})
    untouched = abs(images - IMAGE).max(axis=(1, 2, 3)) < 1e-6
    # Half of the zooms and a quarter of the turns change nothing.
    assert untouched.mean() == pytest.approx(0.7 * (1 - 0.3 / 2) * (1 - 0.3 * 3 / 4), abs=0.08)


def test_mixing_keeps_targets_true_to_the_pixels_and_ignores_padding():
    real = 250
    greys = np.arange(COUNT, dtype=np.uint8)
    flat = np.broadcast_to(greys[:, None, None, None], COPIES.shape)
    partner_shares = {"mixup": [], "cutmix": []}
    for step in range(48):
        images, targets = augment(
            {"mixup": 0.4, "cutmix": 1.0}, flat, seed=step, step=step, real=real
        )
        images, targets = images[:real] * 255, targets[:real]
        np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
        np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), targets @ greys, atol=2e-3)
        assert not targets[:, real:].any()
        blended = np.ptp(images, axis=(1, 2, 3)).max() < 1e-3
        partner_shares["mixup" if blended else "cutmix"].extend(1 - targets.diagonal())
        if not blended:
            pasted = abs(images[..., 0] - greys[:real, None, None]) > 0.5
            boxes = pasted.any(axis=1)[:, None] & pasted.any(axis=2)[:, :, None]
            np.testing.assert_array_equal(pasted, boxes)

    rng = np.random.default_rng(0)
    sides = SIDE * np.sqrt(rng.beta(1, 1, 100_000))
    centres = SIDE * rng.random((2, 100_000))
    inside = np.minimum(centres + sides / 2, SIDE) - np.maximum(centres - sides / 2, 0)
    expected = {"mixup": rng.beta(0.4, 0.4, 100_000), "cutmix": inside.prod(axis=0) / SIDE**2}
    for name, shares in partner_shares.items():
        assert np.mean(shares) == pytest.approx(expected[name].mean(), abs=0.03)
        assert np.std(shares) == pytest.approx(expected[name].std(), abs=0.03)


def test_everything_at_once_maps_over_devices_and_lowers_for_accelerators():
    step = jax.jit(jax.vmap(partial(apply, EVERYTHING, 5)))
    batches = jax.ShapeDtypeStruct((2, 3, SIDE, SIDE, 3), np.uint8)
    exported = jax.export.export(step, platforms=("cuda", "tpu"))(batches)
    assert [(out.shape, out.dtype) for out in exported.out_avals] == [
        ((2, 3, 5, 5, 3), np.float32),
        ((2, 3, 3), np.float32),
    ]


def test_resized_crops_lie_inside_the_image_and_span_their_areas():
    windows = np.tile([0, 0, 100, 0], (2000, 1))
    top, left, side, _ = np.asarray(geometry.shrink_windows(jax.random.key(0), windows, 0.25)).T
    assert_spans(side**2 / 100**2, 0.25, 1)
    assert_spans(np.append(top, left) / (100 - np.append(side, side) + 1e-9), 0, 1)
    assert len(np.unique(augment({"resized_crop": 0.25})[0], axis=0)) == COUNT


def test_turning_one_operation_on_leaves_the_draws_of_the_others():
    alone, both = augment({"cutout": 3})[0], augment({"cutout": 3, "rotate": True, "pad": 1})[0]
    np.testing.assert_array_equal((alone == 0.5).all(-1), (both == 0.5).all(-1))


def test_options_from_json_are_the_same_static_argument():
    assert hash(Augmentation(contrast=[0.7, 1.3])) == hash(Augmentation(contrast=(0.7, 1.3)))


@pytest.mark.parametrize(
    "options",
    [
        {"pad": -1},
        {"pad_mode": "edge"},
        {"flip": True},
        {"views": "all"},
        {"zoom": 1.2},
        {"hue": 0.7},
        {"contrast": 0.2},
        {"saturation": (1.6, 0.6)},
        {"probability": 30},
        {"mixup": float("nan")},
        {"cutout": SIDE},
        {"crop": SIDE + 1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"augment.{next(iter(options))}"):
        augment(options)


def test_floats_are_refused_rather_than_scaled_twice():
    with pytest.raises(UserError, match="uint8"):
        augment({}, COPIES / 255)
