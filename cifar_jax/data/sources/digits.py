"""scikit-learn's 1,797 handwritten digits, which need no download."""

import numpy as np

from cifar_jax.data.cache import Source, Writer
from cifar_jax.data.splits import stratified_sample

TEST_FRACTION = 0.2


def source() -> Source:
    return Source("digits", (), _read)


def _read(writer: Writer) -> list[str]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    test = stratified_sample(digits.target, round(len(images) * TEST_FRACTION))
    writer.add("train", images[~test], digits.target[~test])
    writer.add("test", images[test], digits.target[test])
    return [str(name) for name in digits.target_names]
