"""Downloads, from a server on loopback, and sets prepared by TFDS's own writer."""

import hashlib
import http.server
import importlib.util
import io
import os
import shutil
import socket
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from datasets import examples, pixels, write_cifar
from PIL import Image

from cifar_jax.data import load_dataset
from cifar_jax.data.sources import download
from cifar_jax.data.sources.tfds import import_tfds
from cifar_jax.errors import UserError

TRAIN, TEST = examples(20), examples(5, seed=1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, capsys):
    """Fresh folders, and no connection from this process to anywhere."""
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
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


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder = write_cifar(tmp_path / "set/cifar-10-batches-bin", TRAIN, TEST, binary=True)
    body = Path(shutil.make_archive(tmp_path / "a", "gztar", folder.parent)).read_bytes()
    state = types.SimpleNamespace(body=body, status=200, requests=0, answer=threading.Event())
    state.answer.set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            self.send_response(state.status)
            self.end_headers()
            if state.answer.wait(30) and state.status == 200:
                self.wfile.write(state.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{httpd.server_port}/cifar.tar.gz"
        published = download.Published(url, len(body), hashlib.sha256(body).hexdigest())
        monkeypatch.setattr(download, "published", lambda _: published)
        yield state
        state.body = b""
        state.answer.set()
        httpd.shutdown()


@pytest.mark.parametrize(("name", "size"), [("cifar10", 170052171), ("cifar100", 168513733)])
def test_tfds_gives_the_address_and_checksum(name, size):
    published = download.published(name)
    assert published.url.endswith(f"cifar-{name[5:]}-binary.tar.gz")
    assert (published.size, len(published.sha256)) == (size, 64)


def test_cifar_is_downloaded_once(server):
    data = load_dataset("cifar10", 32)
    np.testing.assert_array_equal(pixels(data.train), TRAIN[0])
    np.testing.assert_array_equal(data.test.labels, TEST[1])
    assert load_dataset("cifar10", 16).train.image_size == 16
    assert server.requests == 1
    script = (
        "import sys; sys.modules['tensorflow_datasets'] = None; "
        "from cifar_jax.data import load_dataset; print(load_dataset('cifar10', 32).fingerprint)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == data.fingerprint


@pytest.mark.parametrize("failure", ["404", "checksum", "timed out"])
def test_a_failed_download_says_how_to_use_a_local_copy(server, failure, monkeypatch):
    if failure == "404":
        server.status = 404
    elif failure == "checksum":
        server.body = server.body[::-1]
    else:
        monkeypatch.setattr(download, "_SILENCE_SECONDS", 0.5)
        server.answer.clear()
    with pytest.raises(UserError, match=rf"{failure}.*\n.*--config.data.source=PATH"):
        load_dataset("cifar10", 32)
    left = Path(os.environ["CIFAR_JAX_CACHE"]).rglob("*")
    assert [path for path in left if path.is_file() and path.suffix != ".lock"] == []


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


def test_a_prepared_set_reads_without_tensorflow(tmp_path):
    splits = {"train": TRAIN, "validation": TEST, "test": (TEST[0], [-1] * 5)}
    folder = write_tfds(tmp_path / "tfds", "shapes", splits, list("abcdefghij"))
    data = load_dataset("tfds:shapes", 32)
    np.testing.assert_array_equal(pixels(data.train), TRAIN[0])
    np.testing.assert_array_equal(data.train.labels, TRAIN[1])
    np.testing.assert_array_equal(pixels(data.val), TEST[0])
    assert (data.class_names, data.test) == (tuple("abcdefghij"), None)
    assert load_dataset("tfds:shapes:1.0.0", 32).fingerprint == data.fingerprint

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
