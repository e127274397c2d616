import json

import numpy as np
import png
import pytest
from datasets import pixels, write_image
from PIL import Image

from cifar_jax.data import Decoding, fit_images, load_dataset, split_dataset
from cifar_jax.errors import UserError

# Twelve pictures that span 0 to 255 between them. The first is much darker than the last.
SCANS = np.random.default_rng(0).integers(0, 36, (12, 8, 8)) + 20 * np.arange(12)[:, None, None]
SCANS[0, 0, 0], SCANS[-1, 0, 0] = 0, 255
LABELS = np.arange(12) // 6


def write_scans(folder, scans, suffix="tif"):
    return [
        write_image(folder / "ab"[n // 6] / f"{n}.{suffix}", scan) for n, scan in enumerate(scans)
    ]


@pytest.mark.parametrize(
    ("dtype", "black", "white", "suffix"),
    [
        ("uint16", 0, 4095, "tif"),
        ("uint16", 0, 1023, "png"),
        ("uint16", 0, 255, "png"),
        ("uint16", 30000, 31000, "tif"),
        ("uint16", 0, 65535, "pgm"),
        ("int32", 0, 255, "tif"),
        ("int32", -1000, 3000, "tif"),
        ("float32", 0, 4095, "tif"),
        ("float32", 0, 1, "tif"),
        ("float32", -0.01, 0.02, "tif"),
    ],
)
def test_one_range_serves_the_set_in_files_arrays_and_prediction(
    tmp_path, dtype, black, white, suffix
):
    scans = (black + SCANS * (white - black) / 255).astype(dtype)
    paths = write_scans(tmp_path, scans, suffix)
    data = load_dataset(tmp_path, 8)
    decoded = pixels(data.train)
    np.testing.assert_allclose(decoded, np.stack([SCANS] * 3, -1), atol=1)
    np.testing.assert_array_equal(pixels(load_dataset((scans, LABELS), 8).train), decoded)
    rule = Decoding.from_json(json.loads(json.dumps(data.decoding.to_json())))
    assert rule == data.decoding
    for darkest in (paths[:1], scans[:1], [Image.fromarray(scans[0])]):
        np.testing.assert_array_equal(fit_images(darkest, rule), decoded[:1])


@pytest.mark.parametrize("bands", ["RGB", "RGBA"])
def test_twelve_bits_in_sixteen_bit_colour_are_kept(tmp_path, bands):
    colour = np.stack([SCANS, 255 - SCANS, SCANS // 2], -1)
    for n, image in enumerate(colour):
        (tmp_path / "ab"[n // 6]).mkdir(exist_ok=True)
        values = np.dstack([np.rint(image * (4095 / 255)), np.full((8, 8), 65535)])
        rows = values[..., : len(bands)].astype(int).reshape(8, -1).tolist()
        png.from_array(rows, f"{bands};16").save(tmp_path / "ab"[n // 6] / f"{n}.png")
    np.testing.assert_array_equal(pixels(load_dataset(tmp_path, 8).train), colour)


def test_the_range_is_fitted_on_training_images_alone():
    scans = (SCANS * 4).astype(np.uint16)
    source = load_dataset({"train": (scans, LABELS), "test": (scans * 50, LABELS)}, Decoding(8))
    ranges = set()
    for fold in range(3):
        data = split_dataset(source, validation=0, folds=3, fold=fold)
        trained = scans[data.train.ids]
        assert data.decoding.value_range == (trained.min(), trained.max())
        assert (pixels(data.test)[-1] == 255).all()
        ranges.add(data.decoding.value_range)
    assert len(ranges) > 1


@pytest.mark.parametrize(
    ("where", "value"),
    [
        (np.s_[:, 0, :5], [1e6, 2e6, np.nan, -np.inf, -3.4e38]),
        (np.s_[:, :12], -32768),
        (np.s_[0], 65535),
    ],
)
def test_hot_pixels_markers_and_blank_frames_do_not_flatten_the_rest(where, value):
    scans = np.kron(SCANS, np.ones((3, 6, 6))).astype(np.float32)
    scans[where] = value
    decoded = pixels(load_dataset((scans, LABELS.repeat(3)), 48).train)[1:, 12:, :, 0]
    assert np.corrcoef(decoded.ravel(), scans[1:, 12:].ravel())[0, 1] > 0.999


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_a_deep_copy_of_an_8_bit_picture_is_that_picture(tmp_path, fit):
    smooth = np.add.outer(np.arange(30), 3 * np.arange(20))
    write_image(tmp_path / "a" / "1.png", smooth.astype(np.uint8))
    write_image(tmp_path / "b" / "1.tif", smooth.astype(np.int32))
    train = load_dataset(tmp_path, Decoding(8, fit)).fit_range().train
    np.testing.assert_allclose(*pixels(train), atol=1)
    assert train.hashes[0] == train.hashes[1]


def test_a_run_of_8_bit_images_takes_deep_files_in_a_usual_range(tmp_path):
    for white, dtype in ((1, "float32"), (255, "uint16"), (4095, "uint16"), (65535, "uint16")):
        path = write_image(tmp_path / "a.tif", (SCANS[5] * white / 255).astype(dtype))
        np.testing.assert_allclose(fit_images([path], 8)[0, ..., 0], SCANS[5], atol=1)
    with pytest.raises(UserError, match="from -128 to"):
        fit_images([write_image(tmp_path / "a.tif", SCANS[0].astype(np.int32) - 128)], 8)


def test_format_1_keeps_the_top_8_bits(tmp_path):
    paths = write_scans(tmp_path, (SCANS * 16).astype(np.uint16))
    rule = Decoding.from_json(Decoding.format_1(8).to_json())
    data = load_dataset(tmp_path, rule).fit_range()
    assert data.decoding == rule
    np.testing.assert_array_equal(pixels(data.train)[..., 0], SCANS * 16 >> 8)
    np.testing.assert_array_equal(fit_images(paths, rule), pixels(data.train))
