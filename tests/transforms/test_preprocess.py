import jax
import numpy as np
import pytest
from PIL import Image

from cifar_jax.errors import UserError
from cifar_jax.transforms.preprocess import MAX_ZCA_SIDE, Preprocess, fit_preprocess


def correlated_images(count=500, seed=0):
    rng = np.random.default_rng(seed)
    images = 0.3 * rng.random((count, 4, 4, 3)) + 0.3 * rng.random((count, 1, 1, 1))
    return (images * [1, 0.7, 1.2] + [0.1, 0.4, 0]).astype(np.float32)


IMAGES = correlated_images()


def fit(images=IMAGES, **options):
    return fit_preprocess(
        lambda: (images[i : i + 200] for i in range(0, len(images), 200)), **options
    )


def apply(preprocess, images=IMAGES):
    return np.float64(jax.jit(Preprocess.__call__)(preprocess, images))


def scaled(images, scale, fitted_on):
    axes = {"channel": (0, 1, 2), "feature": 0}.get(scale)
    if axes is None:
        return 2 * images - 1 if scale == "signed" else images
    return (images - fitted_on.mean(axes)) / fitted_on.std(axes, ddof=int(scale == "feature"))


@pytest.mark.parametrize("zca", [False, True])
@pytest.mark.parametrize("scale", ["unit", "signed", "channel", "feature"])
def test_scaling_and_zca_match_numpy_on_unseen_images(scale, zca):
    unseen = correlated_images(seed=1)
    train = np.float64(IMAGES)
    expected = scaled(np.float64(unseen), scale, train)
    if zca:
        rows = scaled(train, scale, train).reshape(len(train), -1)
        u, eigenvalues, _ = np.linalg.svd(np.cov(rows.T))
        matrix = u @ np.diag(1 / np.sqrt(eigenvalues + 0.01)) @ u.T
        expected = (expected.reshape(rows.shape) - rows.mean(axis=0)) @ matrix
    result = apply(fit(scale=scale, zca=zca), unseen)
    np.testing.assert_allclose(result, expected.reshape(result.shape), atol=2e-5)


def test_standardised_channels_have_mean_zero_and_deviation_one():
    result = apply(fit(scale="channel"))
    np.testing.assert_allclose(result.mean(axis=(0, 1, 2)), 0, atol=1e-6)
    np.testing.assert_allclose(result.std(axis=(0, 1, 2)), 1, atol=1e-6)


@pytest.mark.parametrize("images", [IMAGES, 0.9 + IMAGES / 200], ids=["plain", "bright_and_faint"])
def test_whitened_data_has_identity_covariance(images):
    rows = apply(fit(images, zca=True, zca_epsilon=1e-12), images).reshape(len(images), -1)
    np.testing.assert_allclose(np.cov(rows.T), np.eye(48), atol=1e-3)


def test_contrast_normalisation_matches_numpy():
    images = np.float64(IMAGES)
    centred = images - images.mean(axis=(1, 2, 3), keepdims=True)
    expected = centred / centred.std(axis=(1, 2, 3), keepdims=True)
    np.testing.assert_allclose(apply(fit(contrast=True)), expected, atol=1e-5)
    np.testing.assert_allclose(apply(fit(contrast=True), IMAGES * 0 + 0.7), 0, atol=1e-4)


def test_yuv_matches_pillow_and_equalises_y():
    pixels = np.random.default_rng(0).normal(100, 25, (3, 16, 16, 3)).clip(0, 255).astype(np.uint8)
    pixels[2] = (10, 80, 200)
    for image, result in zip(pixels, apply(fit(yuv=True), pixels / 255), strict=True):
        chroma = np.asarray(Image.fromarray(image).convert("YCbCr"))[..., 1:]
        u_v = (chroma - 128.0) / 255 * [0.492 * 1.772, 0.877 * 1.402] + 0.5
        np.testing.assert_allclose(result[..., 1:], u_v, atol=1.5 / 255)
        y = (np.int32(image) @ [299, 587, 114] + 500) // 1000
        lighter = y[y > y.min()]
        expected = (lighter <= y[..., None]).mean(axis=-1) if lighter.size else y / 255
        np.testing.assert_allclose(result[..., 0], expected, atol=1e-6)


@pytest.mark.parametrize("options", [{"scale": "channel"}, {"scale": "feature", "zca": True}])
@pytest.mark.parametrize("count", [1, 500])
def test_constant_features_stay_zero(options, count):
    images = IMAGES[:count].copy()
    images[..., 2] = 0.7
    preprocess = fit(images, **options)
    result = apply(preprocess, images)
    assert np.isfinite(result).all()
    np.testing.assert_allclose(result[..., 2], 0, atol=1e-4)
    assert abs(apply(preprocess)).max() < 100


def test_the_data_is_read_once_and_only_when_needed():
    passes = []

    def batches():
        passes.append(1)
        yield IMAGES[:200]

    fit_preprocess(batches, yuv=True, contrast=True, scale="signed")
    assert not passes
    fit_preprocess(batches, contrast=True, scale="feature", zca=True)
    assert passes == [1]


def test_a_saved_preprocessing_is_the_same_and_exports_with_a_free_batch(tmp_path):
    options = {"yuv": True, "contrast": True, "scale": "feature", "zca": True, "zca_epsilon": 0.1}
    fitted = fit(**options)
    np.savez(tmp_path / "saved.npz", **fitted.arrays())
    with np.load(tmp_path / "saved.npz") as arrays:
        restored = Preprocess.restore(arrays, **options)
        with pytest.raises(UserError, match="zca=False"):
            Preprocess.restore(arrays)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 3"), np.float32)
    exported = jax.export.export(jax.jit(restored.__call__))(batch)
    np.testing.assert_allclose(exported.call(IMAGES), apply(fitted), atol=1e-5)
    np.testing.assert_allclose(apply(fitted).mean(axis=0), 0, atol=1e-4)


def test_zca_past_its_limit_is_refused_at_the_first_batch():
    def batches():
        yield np.zeros((1, MAX_ZCA_SIDE + 1, MAX_ZCA_SIDE + 1, 3), np.float32)
        pytest.fail("read on")

    with pytest.raises(UserError, match=r"64x64.*data\.image_size"):
        fit_preprocess(batches, zca=True)


def test_mistakes_name_the_cause():
    with pytest.raises(UserError, match="Did you mean channel"):
        fit(scale="channels")
    with pytest.raises(UserError, match="zca_epsilon"):
        fit(zca=True, zca_epsilon=0)
    with pytest.raises(UserError, match="no training images"):
        fit(IMAGES[:0], scale="channel")
    with pytest.raises(UserError, match="Divide by 255"):
        fit()(np.zeros((1, 4, 4, 3), np.uint8))
    with pytest.raises(UserError, match="fitted on 4x4"):
        fit(scale="feature")(IMAGES[:, :1, :1])
