import types

import numpy as np
import pytest
from scipy import ndimage

from cifar_jax.analysis import occlusion


def random_images(count, size):
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def test_probes_are_periscopes_at_128():
    images = random_images(2, 128)
    noise = np.random.RandomState(0).standard_normal((19, 19, 3))
    probes = occlusion.probes(images)
    assert probes.shape == (2, 16, 16, 128, 128, 3)
    for row, column in np.ndindex(16, 16):
        expected = images[1] / 255
        patch = expected[7 * row : 7 * row + 23, 7 * column : 7 * column + 23]
        patch[:] = patch.mean((0, 1)) + 0.5
        patch[2:-2, 2:-2] += noise
        patch %= 1
        assert abs(probes[1, row, column] - 255 * expected).max() <= 0.5001


def test_masks_and_blending_are_periscopes_at_128():
    smooth = ndimage.gaussian_filter(np.random.default_rng(1).random((16, 16)), 2)
    score = np.clip((smooth.mean() + smooth.std() - smooth) / (2 * smooth.std() + 1e-6), 0, 1)
    total, count = np.zeros((2, 128, 128))
    for row, column in np.ndindex(16, 16):
        total[7 * row : 7 * row + 23, 7 * column : 7 * column + 23] += score[row, column]
        count[7 * row : 7 * row + 23, 7 * column : 7 * column + 23] += 1
    value = ndimage.gaussian_filter(total / (count + 0.01), 7, mode="nearest")
    expected = np.clip((value - 0.4) / 0.2, 0, 1)
    assert (expected.min(), expected.max()) == (0, 1)

    mask = occlusion.masks(np.stack([np.full((16, 16), 0.3), smooth]), 128)
    np.testing.assert_allclose(mask[1], expected, atol=1e-9)
    assert not mask[0].any()  # no patch matters

    images = random_images(2, 128)
    blurred = ndimage.gaussian_filter(images[1].astype(float), (12, 12, 0), mode="nearest")
    goal = expected[..., None] * images[1] + (1 - expected[..., None]) * blurred
    assert abs(occlusion.focus(images, mask)[1] - goal).max() <= 0.501


@pytest.mark.parametrize("size", [4, 8, 19, 32, 64, 117, 224, 1024])
def test_patches_cover_any_image(size):
    starts, side = occlusion.patch_grid(size)
    assert len(starts) <= 16
    assert {start + offset for start in starts for offset in range(side)} == set(range(size))


def test_detection_finds_where_each_class_is_read():
    def probabilities(pixels, windows):
        spots = [pixels[:, 4:10, 22:28], pixels[:, 22:28, 4:10]]
        return np.stack([(spot == 255).mean((1, 2, 3)) for spot in spots], -1)[None]

    net = types.SimpleNamespace(input_size=32, class_names="ab", probabilities=probabilities)
    classes = np.array([[0, 1]] * 16 + [[1, 0]])  # the last is in a chunk of its own
    found = occlusion.detect(net, np.full((17, 32, 32, 3), 255, np.uint8), classes)
    mask = occlusion.masks(found, 32)
    np.testing.assert_array_equal(mask[:, :, 7, 25], classes == 0)
    np.testing.assert_array_equal(mask[:, :, 25, 7], classes == 1)
