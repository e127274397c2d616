import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from cifar_jax.transforms import trivial

SIDE = 32
STRENGTHS = np.float32([-1, -17 / 30, 0, 4 / 30, 22 / 30, 1])


def affine(image, xy=0, x0=0, yx=0, y0=0):
    centre = SIDE / 2
    matrix = (1, xy, x0 - xy * centre, yx, 1, y0 - yx * centre)
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


PILLOW = {
    "identity": lambda image, s: image,
    "shear_x": lambda image, s: affine(image, xy=0.99 * s),
    "shear_y": lambda image, s: affine(image, yx=0.99 * s),
    "translate_x": lambda image, s: affine(image, x0=32 * s),
    "translate_y": lambda image, s: affine(image, y0=32 * s),
    "rotate": lambda image, s: image.rotate(135 * s),
    "brightness": lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.99 * s),
    "colour": lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.99 * s),
    "contrast": lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.99 * s),
    "sharpness": lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.99 * s),
    "posterise": lambda image, s: ImageOps.posterize(image, 8 - round(6 * abs(s))),
    "solarise": lambda image, s: ImageOps.solarize(image, 256 * (1 - abs(s))),
    "autocontrast": lambda image, s: ImageOps.autocontrast(image),
    "equalise": lambda image, s: ImageOps.equalize(image),
}


@pytest.mark.parametrize("name", trivial.OPERATIONS)
def test_each_operation_matches_pillow(name):
    images = np.random.default_rng(0).normal(120, 30, (len(STRENGTHS), SIDE, SIDE, 3))
    images = images.clip(0, 255).astype(np.uint8)
    images[1, ..., 0] = 77  # a constant channel
    expected = [
        PILLOW[name](Image.fromarray(image), float(strength))
        for image, strength in zip(images, STRENGTHS, strict=True)
    ]
    result = jax.jit(trivial.apply_operation, static_argnums=0)(name, images, STRENGTHS)
    wrong = abs(np.int32(result) - np.int32(expected)) > 1  # Pillow truncates where we round
    # At 135 degrees the diagonals fall exactly between two pixels.
    assert wrong.mean() <= (0.025 if name == "rotate" else 0)


@pytest.mark.parametrize("count", [1, 20])
def test_each_image_stays_in_its_row_and_gets_any_operation_at_any_strength(count, monkeypatch):
    names = list(trivial.OPERATIONS)

    def mark(name, images, strengths):
        marks = jax.numpy.round(30 + 30 * strengths).astype(np.uint8)
        return images.at[:, 0, 0, 1].set(names.index(name)).at[:, 0, 0, 2].set(marks)

    monkeypatch.setattr(trivial, "apply_operation", mark)
    images = np.broadcast_to(
        np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 1, 1, 3)
    )
    keys = jax.random.split(jax.random.key(0), 2800)
    marked = jax.jit(jax.vmap(lambda key: trivial.trivial_augment(key, images)))(keys)
    rows, operations, strengths = np.asarray(marked)[:, :, 0, 0].T
    assert (rows == np.arange(count)[:, None]).all()
    for row in operations:
        np.testing.assert_allclose(np.bincount(row, minlength=14), 200, atol=60)
    assert set(strengths[0]) == set(range(61))
