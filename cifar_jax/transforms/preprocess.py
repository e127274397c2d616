"""Preprocessing: fitted once on training images, then applied to everything the net sees.

In order: YUV, contrast normalisation, scaling, ZCA whitening.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from cifar_jax.config.settings import check
from cifar_jax.errors import UserError
from cifar_jax.transforms.colour import equalised_yuv, normalise_contrast

MAX_ZCA_SIDE = 64  # memory grows with the fourth power of the side, and time with the sixth
_CONSTANT = 1e-5  # a deviation below this is rounding error, and not divided by

Batches = Callable[[], Iterable[ArrayLike]]


@struct.dataclass
class Preprocess:
    """A fitted preprocessing. It is a pytree, so it can be an argument of a jitted function."""

    mean: ArrayLike  # float32 [3], or [s, s, 3] for one value a feature
    std: ArrayLike  # likewise
    whitening: ArrayLike | None = None  # float32 [s * s * 3, s * s * 3]
    yuv: bool = struct.field(pytree_node=False, default=False)
    contrast: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Floats [N, s, s, 3] in [0, 1] to the net's float32 input, of the same shape."""
        x = _per_image(images, yuv=self.yuv, contrast=self.contrast)
        fitted = np.shape(self.mean)
        if len(fitted) == 3 and x.shape[1:] != fitted:
            raise UserError(
                f"Per-feature scaling and ZCA were fitted on {fitted[0]}x{fitted[1]} images and "
                f"cannot take {x.shape[1]}x{x.shape[2]}. Keep one size, or scale by channel."
            )
        x = (x - self.mean) / self.std
        if self.whitening is None:
            return x
        # Whitening magnifies faint directions, which a GPU's default products would round away.
        flat = jnp.matmul(jax.lax.collapse(x, 1), self.whitening, precision="highest")
        return flat.reshape(x.shape)

    def arrays(self) -> dict[str, np.ndarray]:
        """What was fitted, for saving."""
        fitted = {"mean": self.mean, "std": self.std, "whitening": self.whitening}
        return {name: np.asarray(value) for name, value in fitted.items() if value is not None}

    @classmethod
    def restore(
        cls,
        arrays: Mapping[str, Any],
        *,
        yuv: bool = False,
        contrast: bool = False,
        scale: str = "unit",
        zca: bool = False,
        zca_epsilon: float = 0.01,
    ) -> "Preprocess":
        """Rebuilds a preprocessing from its `arrays()` and the options that it was fitted with."""
        del scale, zca_epsilon  # the arrays already hold their effect
        names = ("mean", "std", "whitening") if zca else ("mean", "std")
        if set(arrays) != set(names):
            raise UserError(
                f"The saved preprocessing holds {sorted(arrays)}, but zca={zca} needs "
                f"{sorted(names)}. Give the options that it was fitted with."
            )
        fitted = {name: jnp.asarray(arrays[name], jnp.float32) for name in names}
        return cls(**fitted, yuv=yuv, contrast=contrast)


def fit_preprocess(
    batches: Batches,
    *,
    yuv: bool = False,
    contrast: bool = False,
    scale: str = "unit",
    zca: bool = False,
    zca_epsilon: float = 0.01,
) -> Preprocess:
    """Fits a preprocessing in at most one pass over the training images.

    Args:
        batches: Gives batches of floats [n, s, s, 3] in [0, 1]. Called only if there is
            something to fit.
        yuv: Convert to YUV and equalise each image's Y.
        contrast: Give each image mean 0 and deviation 1 (global contrast normalisation).
        scale: "unit" keeps [0, 1] and "signed" maps it to [-1, 1]. "channel" standardises each
            channel over the data, and "feature" each channel of each pixel.
        zca: Then centre, and multiply by U diag(1 / sqrt(eigenvalue + zca_epsilon)) Uᵀ of the
            covariance.
        zca_epsilon: Keeps faint directions from being magnified without bound.
    """
    check("preprocess.scale", scale)
    if zca and not zca_epsilon > 0:
        raise UserError(f"preprocess.zca_epsilon must be above 0, not {zca_epsilon}.")

    mean = np.full(3, 0.5 if scale == "signed" else 0.0)
    std = np.full(3, 0.5 if scale == "signed" else 1.0)
    arrays = {}
    if zca or scale in ("channel", "feature"):
        count, mean, variance, covariance = _moments(batches, yuv=yuv, contrast=contrast, zca=zca)
        if scale == "feature":
            std = _deviation(variance)
        elif scale == "channel":
            within = variance.mean(axis=(0, 1)) * (count - 1) / count
            std = _deviation(within + mean.var(axis=(0, 1)))
        if covariance is not None:
            stds = np.broadcast_to(std, mean.shape).ravel()
            arrays["whitening"] = _zca_matrix(covariance / stds / stds[:, None], zca_epsilon)
        elif scale == "channel":
            mean = mean.mean(axis=(0, 1))
    arrays |= {"mean": mean, "std": std}
    return Preprocess.restore(arrays, yuv=yuv, contrast=contrast, zca=zca)


def check_zca_size(height: int, width: int) -> None:
    """Refuses images too large to whiten."""
    if height * width > MAX_ZCA_SIDE**2:
        raise UserError(
            f"ZCA takes images of up to {MAX_ZCA_SIDE}x{MAX_ZCA_SIDE}, not {height}x{width}. "
            "Turn preprocess.zca off, or lower data.image_size or augment.crop."
        )


def _per_image(images: ArrayLike, *, yuv: bool, contrast: bool) -> jax.Array:
    """The steps that need no fitting."""
    x = jnp.asarray(images)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UserError(f"Preprocessing takes floats in [0, 1], not {x.dtype}. Divide by 255.")
    x = x.astype(jnp.float32)
    if yuv:
        x = equalised_yuv(x)
    return normalise_contrast(x) if contrast else x


def _moments(
    batches: Batches, *, yuv: bool, contrast: bool, zca: bool
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray | None]:
    """The count, each feature's mean and variance [s, s, 3], and for ZCA their covariance.

    Sums are taken about the first batch's mean, so that little cancels in float32.
    """
    prepare = jax.jit(partial(_per_image, yuv=yuv, contrast=contrast))
    count, origin, products = 0, None, None
    for batch in batches():
        if origin is None:
            shape = np.shape(batch)[1:]
            if zca:
                check_zca_size(*shape[:2])
                products = jnp.zeros((np.prod(shape),) * 2, jnp.float32)
            origin = np.asarray(prepare(batch)).mean(axis=0)
            sums = np.zeros((2, *shape), np.float64)
        batch_sums, products = _accumulate(prepare(batch), origin, products)
        sums += np.asarray(batch_sums)
        count += np.shape(batch)[0]
    if origin is None:
        raise UserError("There are no training images to fit the preprocessing on.")

    offset, degrees = sums[0] / count, max(count - 1, 1)
    variance = np.maximum(sums[1] - count * offset**2, 0) / degrees
    covariance = None
    if products is not None:
        covariance = (np.asarray(products) - np.outer(count * offset, offset)) / degrees
    return count, origin + offset, variance, covariance


@partial(jax.jit, donate_argnames="products")
def _accumulate(
    images: jax.Array, origin: ArrayLike, products: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """A batch's sums and sums of squares, and the running sum of products of its features."""
    x = images - origin
    if products is not None:
        flat = jax.lax.collapse(x, 1)
        products += jnp.matmul(flat.T, flat, precision="highest")
    return jnp.stack([x.sum(axis=0), (x * x).sum(axis=0)]), products


def _deviation(variance: np.ndarray) -> np.ndarray:
    return np.where(variance > _CONSTANT**2, np.sqrt(variance), 1.0)


def _zca_matrix(covariance: np.ndarray, epsilon: float) -> np.ndarray:
    # In float64 on the host: the eigenvalues span more digits than float32 has.
    eigenvalues, vectors = np.linalg.eigh(covariance)
    vectors *= (np.maximum(eigenvalues, 0) + epsilon) ** -0.25
    return vectors @ vectors.T
