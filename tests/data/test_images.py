import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import png
import pytest
from datasets import examples, pixels, write_image
from PIL import Image, ImageCms, PngImagePlugin

from cifar_jax.data import (
    Decoding,
    fit_images,
    images,
    list_images,
    load_dataset,
    read_images,
    workers,
)
from cifar_jax.errors import UserError

PHOTO = examples(1, size=16)[0][0]


def read(path, size=16):
    return next(read_images([path], size, 1))[0]


def reference_png(path):
    """RGB on white, by pypng's decoder."""
    width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
    values = np.array([list(row) for row in rows]).reshape(height, width, -1)
    top = 2 ** info["bitdepth"] - 1
    if info["planes"] == 1 and not info["greyscale"]:
        rgba = np.array([(*entry, 255)[:4] for entry in info["palette"]])[values[..., 0]] / 255
        colour, alpha = rgba[..., :3], rgba[..., 3:]
    elif info["alpha"]:
        colour, alpha = values[..., :-1] / top, values[..., -1:] / top
    else:
        colour, alpha = values / top, (values != info.get("transparent", -1)).any(-1, keepdims=True)
    return np.rint(255 * np.broadcast_to(colour * alpha + 1 - alpha, (height, width, 3)))


def test_all_of_pngsuite(real_data):
    paths = list_images(real_data / "pngsuite")
    assert len(paths) == 161
    for path in paths:
        expected = reference_png(path).astype(np.uint8)
        size = min(expected.shape[:2])
        tolerance = 2 if path.stem.endswith("16") else 0  # 16 bits are cut to 8, not rounded.
        difference = read(path, size).astype(int) - fit_images(expected[None], size)[0]
        assert np.abs(difference).max() <= tolerance, path.name


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("planes", [1, 3])
def test_png_depths_with_a_transparent_colour(tmp_path, depth, planes):
    depth = max(depth, 8) if planes == 3 else depth
    values = np.random.default_rng(0).integers(0, 2**depth, (4, 4 * planes))
    key = tuple(values[0, :planes].tolist())
    with (tmp_path / "a.png").open("wb") as file:
        writer = png.Writer(4, 4, greyscale=planes == 1, bitdepth=depth, transparent=key)
        writer.write(file, values.tolist())
    decoded = read(tmp_path / "a.png", 4)
    assert decoded[0, 0].tolist() == [255, 255, 255]
    np.testing.assert_allclose(decoded, reference_png(tmp_path / "a.png"), atol=1)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "jpg", (90, 90, 90)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("LA", (0, 51), "png", (204, 204, 204)),
        ("RGBA", (255, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 102), "tiff", (153, 153, 255)),
        ("CMYK", (255, 0, 55, 0), "jpg", (0, 255, 200)),
        ("P", (10, 200, 30), "gif", (10, 200, 30)),
        ("I;16", 0x8000, "tiff", (128, 128, 128)),
        ("I;16", 0x4000, "pgm", (64, 64, 64)),
        ("F", 0.2, "tiff", (51, 51, 51)),
        ("RGB", (120, 120, 120), "webp", (120, 120, 120)),
        ("RGB", (10, 200, 30), "tga", (10, 200, 30)),
    ],
)
def test_every_mode_gives_three_channels(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (30, 20), colour).save(tmp_path / f"a.{suffix}")
    decoded = read(tmp_path / f"a.{suffix}")
    assert (decoded.shape, decoded.dtype) == ((16, 16, 3), np.uint8)
    np.testing.assert_allclose(decoded, np.broadcast_to(expected, decoded.shape), atol=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "heic"])
def test_a_sideways_photo_is_upright_in_training_and_prediction(tmp_path, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    upright = np.zeros((96, 64, 3), np.uint8)
    upright[:48, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "cat" / f"a.{suffix}"
    write_image(path, np.rot90(upright), exif=exif.tobytes())
    np.testing.assert_allclose(read(path), fit_images(upright[None], 16)[0], atol=12)
    np.testing.assert_array_equal(pixels(load_dataset(tmp_path, 16).train)[0], read(path))


def test_what_would_vanish_on_white_is_shown():
    shape = np.where(PHOTO[..., 0] > np.median(PHOTO[..., 0]), 255, 0).astype(np.uint8)
    icon, no_alpha = np.dstack([np.full_like(PHOTO, 255), shape]), np.dstack([PHOTO, 0 * shape])
    pictures = [Image.fromarray(rgba) for rgba in (icon, no_alpha, 0 * icon)]
    expected = [np.dstack([255 - shape] * 3), PHOTO, np.full_like(PHOTO, 255)]
    np.testing.assert_array_equal(fit_images(pictures, Decoding(16)), expected)
    assert (fit_images(pictures, Decoding.format_1(16)) == 255).all()


def test_damaged_metadata_is_ignored(tmp_path):
    clean = write_image(tmp_path / "a.jpg", PHOTO)
    odd = write_image(tmp_path / "b.jpg", PHOTO, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    np.testing.assert_array_equal(read(odd), read(clean))


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = (
        srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    )
    path = write_image(tmp_path / "a.png", PHOTO, icc_profile=red_for_blue)
    np.testing.assert_allclose(read(path), PHOTO[..., ::-1], atol=1)


def test_stretch_and_pad_keep_the_whole_picture_and_crop_its_centre():
    tall = np.full((1, 96, 32, 3), 50, np.uint8)
    tall[:, :24] = 200
    stretched, padded, cropped = (
        fit_images(tall, Decoding(12, fit))[0, ..., 0] for fit in ("stretch", "pad", "crop")
    )
    assert (stretched[0] == 200).all() and (stretched[-1] == 50).all()
    assert padded[[0, -1]].tolist() == [[0] * 4 + [value] * 4 + [0] * 4 for value in (200, 50)]
    assert (cropped == 50).all()
    assert fit_images(tall, 12)[0, 0, 6, 0] == 200
    np.testing.assert_array_equal(fit_images(tall, Decoding.format_1(12))[0, ..., 0], cropped)
    assert fit_images([np.full((1, 900), 9, np.uint8)], Decoding(4, "pad")).sum() == 9 * 4 * 3


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_files_pillow_images_and_arrays_decode_alike(tmp_path, fit, channels):
    image = np.random.default_rng(0).integers(0, 256, (37, 23, channels), np.uint8)
    path, rule = write_image(tmp_path / "a.png", image.squeeze()), Decoding(16, fit)
    with Image.open(path) as opened:
        mixed = fit_images([path, str(path), opened, image, image.squeeze(), PHOTO], rule)
    np.testing.assert_array_equal(mixed, [read(path, rule)] * 5 + [PHOTO])
    np.testing.assert_array_equal(fit_images(image[None], rule), mixed[:1])
    np.testing.assert_array_equal(fit_images(np.array([str(path)]), rule), mixed[:1])


def test_a_pillow_image_is_turned_upright_and_left_as_it_was(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_image(tmp_path / "a.jpg", PHOTO[:8], exif=exif.tobytes())
    with Image.open(path) as opened:
        np.testing.assert_array_equal(fit_images([opened], 16)[0], read(path))
        assert (opened.size, opened.getexif()[0x0112]) == ((16, 8), 6)


def test_a_png_with_megabytes_of_text_decodes(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "edit " * 2**20, zip=True)
    np.testing.assert_array_equal(read(write_image(tmp_path / "a.png", PHOTO, pnginfo=text)), PHOTO)


def test_a_large_jpeg_is_close_to_its_full_decoding(tmp_path):
    large = Image.fromarray(PHOTO).resize((1001, 751), Image.Resampling.BICUBIC)
    large.save(tmp_path / "a.jpg", quality=95)
    full = np.asarray(Image.open(tmp_path / "a.jpg"))
    np.testing.assert_allclose(read(tmp_path / "a.jpg"), fit_images(full[None], 16)[0], atol=4)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (PHOTO[None] / 255, "uint8"),
        (PHOTO, r"image\[None\]"),
        (PHOTO.transpose(2, 0, 1)[None], "channels last"),
        ([PHOTO, PHOTO / 255], "uint8"),
        ([PHOTO, None], "numbers"),
        ([PHOTO[None]], "channels last"),
    ],
)
def test_wrong_arrays_are_refused(array, message):
    with pytest.raises(UserError, match=message):
        fit_images(array, 16)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_cut_image_is_right_or_named(tmp_path, suffix):
    path = write_image(tmp_path / f"cut.{suffix}", PHOTO)
    whole, expected, refused = path.read_bytes(), read(path), []
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(read(path), expected)
        except UserError as error:
            refused.append(str(error))
    assert len(refused) >= len(whole) // 7 - 1
    assert all(path.name in message for message in refused)


def test_an_altered_png_is_right_or_refused(tmp_path):
    path = write_image(tmp_path / "a.png", PHOTO)
    whole = path.read_bytes()
    for position in range(len(whole) - 12):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 16]) + whole[position + 1 :])
        with pytest.raises(UserError, match=r"a\.png"):
            read(path)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    stream = io.BytesIO()
    Image.new("L", (1, 1)).save(stream, "PNG")
    small = stream.getvalue()
    header = b"IHDR" + struct.pack(">II", 16000, 16000) + small[24:29]
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    (tmp_path / "huge.png").write_bytes(huge)
    with pytest.raises(UserError, match=r"huge\.png.*250,000,000"):
        read(tmp_path / "huge.png")


def test_heic_without_its_extra_says_what_to_install(tmp_path):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    script = (
        "import sys; sys.modules['pillow_heif'] = None; from cifar_jax.data import read_images; "
        "list(read_images(sys.argv[1:], 8, 1))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a.heic"], capture_output=True
    )
    assert b"pip install 'cifar-jax[heic]'" in result.stderr


def test_listing_is_in_id_order_without_hidden_files(tmp_path):
    names = [f"{number}.png" for number in range(1, 13)] + ["b/2.JPG", "b/10.jpg", "C/1.png"]
    for name in [*names, "._1.png", ".cache/1.png", "__MACOSX/1.png"]:
        write_image(tmp_path / name, PHOTO)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in names]
    assert list_images(tmp_path / "3.png") == [tmp_path / "3.png"]


def test_listing_nothing_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no images"):
        list_images(tmp_path)
    with pytest.raises(UserError, match="does not exist"):
        list_images(tmp_path / "test")
    (tmp_path / "test.7z").touch()
    with pytest.raises(UserError, match="7z x"):
        list_images(tmp_path / "test")


def test_workers_keep_order_and_name_every_corrupt_image(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_SERIAL_SECONDS", 0)
    monkeypatch.setattr(images, "_JOB_SECONDS", 0)
    for module in (images, workers):
        monkeypatch.setattr(module, "worker_count", lambda: 2)
    expected, _ = examples(50, size=8)
    paths = [write_image(tmp_path / f"{n}.png", image) for n, image in enumerate(expected)]
    chunks = list(read_images(paths, 8, 16))
    assert [len(chunk) for chunk in chunks] == [16, 16, 16, 2]
    np.testing.assert_array_equal(np.concatenate(chunks), expected)
    paths[2].write_bytes(b"")
    paths[40].unlink()
    with pytest.raises(UserError, match=r"(?s)2 images.*/2\.png.*/40\.png is missing"):
        list(read_images(paths, 8, 16))
    skipped = []
    rest = np.concatenate(list(read_images(paths, 8, 16, skipped=skipped)))
    assert [file[:2] for file in skipped] == [(2, str(paths[2])), (40, str(paths[40]))]
    np.testing.assert_array_equal(rest, np.delete(expected, [2, 40], axis=0))


def test_workers_run_only_a_little_ahead_and_report_a_death(monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda: 1)
    jobs = iter(range(1000))
    assert next(workers.parallel_map(str, jobs)) == "0"
    assert next(jobs) < 10
    with pytest.raises(UserError, match="status 3"):
        list(workers.parallel_map(sys.exit, [3]))
