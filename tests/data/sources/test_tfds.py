"""Sets prepared by TFDS's own writer."""

import importlib.util
import io
import socket
import sys

import numpy as np
import pytest
from datasets import examples, pixels
from PIL import Image

from cifar_jax.data import load_dataset
from cifar_jax.data.sources.tfds import import_tfds
from cifar_jax.errors import UserError

TRAIN, TEST = examples(20), examples(5, seed=1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, capsys):
    """Fresh folders, and no connection from this process to anywhere."""
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(tmp_path / "cache"))
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("These tests have no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    import_tfds()
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "tfds"))
    yield
    assert not attempts
    assert capsys.readouterr().out == ""


def write_tfds(root, name, splits, class_names):
    tfds = import_tfds()
    features = tfds.features.FeaturesDict(
        {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=class_names)}
    )
    folder = root / name / "1.0.0"
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, 8, file_format="array_record")
    writer.initialize_splits(list(splits))
    for split, (images, labels) in splits.items():
        for image, label in zip(images, labels, strict=True):
            Image.fromarray(image).save(encoded := io.BytesIO(), "PNG")
            writer.add_examples({split: [{"photo": encoded.getvalue(), "kind": label}]})
    writer.close_all()
    return folder


def test_a_prepared_set_reads_without_tensorflow(tmp_path, monkeypatch):
    pytest.importorskip("array_record", reason="TFDS installs it only on Linux")
    splits = {"train": TRAIN, "validation": TEST, "test": (TEST[0], [-1] * 5)}
    folder = write_tfds(tmp_path / "tfds", "shapes", splits, list("abcdefghij"))
    data = load_dataset("tfds:shapes", 32)
    np.testing.assert_array_equal(pixels(data.train), TRAIN[0])
    np.testing.assert_array_equal(data.train.labels, TRAIN[1])
    np.testing.assert_array_equal(pixels(data.val), TEST[0])
    assert (data.class_names, data.test) == (tuple("abcdefghij"), None)
    assert load_dataset("tfds:shapes:1.0.0", 32).fingerprint == data.fingerprint

    with monkeypatch.context() as patch, pytest.raises(UserError, match="only on Linux"):
        patch.setitem(sys.modules, "array_record", None)
        load_dataset("tfds:shapes", 16)

    shard = min(folder.glob("*train*"))
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(UserError, match="train split"):
        load_dataset("tfds:shapes", 32)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnsit", "Did you mean mnist"),
        ("ag_news_subset", "image-classification"),
        ("somewhere:mnist", "community"),
        ("", "Cannot open"),
    ],
)
def test_sets_that_cannot_be_read_say_why(name, message):
    with pytest.raises(UserError, match=message):
        load_dataset(f"tfds:{name}", 32)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="it is installed")
def test_preparing_without_tensorflow_says_what_to_install():
    with pytest.raises(UserError, match=r"pip install 'cifar-jax\[tensorflow\]'"):
        load_dataset("tfds:mnist", 32)


def test_preparing_with_tensorflow():
    pytest.importorskip("tensorflow")
    tfds = import_tfds()

    class LocalShapes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(num_classes=10),
            }
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for key, (image, label) in enumerate(zip(*TRAIN, strict=True)):
                yield key, {"image": image, "label": label}

    data = load_dataset("tfds:local_shapes", 32)
    np.testing.assert_array_equal(pixels(data.train), TRAIN[0])
    np.testing.assert_array_equal(data.train.labels, TRAIN[1])
