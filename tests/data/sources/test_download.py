"""Downloads, from a server on loopback whose paths stand for mirrors."""

import hashlib
import http.server
import logging
import shutil
import socket
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from datasets import examples, pixels, write_cifar

from cifar_jax.data import load_dataset
from cifar_jax.data.sources import download
from cifar_jax.errors import UserError

TRAIN, TEST = examples(20), examples(5, seed=1)


def archive(folder, **options):
    write_cifar(folder / "set/cifar-10", TRAIN, TEST, **options)
    return Path(shutil.make_archive(folder / "a", "gztar", folder / "set"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`mirrors(*behaviours)` makes these the only addresses. `requests` has each path and start."""
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PUBLISHED", {})
    body = archive(tmp_path).read_bytes()
    state = types.SimpleNamespace(size=len(body), requests=[], folder=tmp_path / "cache/downloads")
    ended = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            how = self.path[1:]
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            state.requests.append((how, start))
            if how == "missing" or (how == "dies" and start):
                return self.send_error(404)
            start = 0 if how == "ignores-range" else start
            data = {"wrong": body[::-1], "page": b"<html>Sign in</html>"}.get(how, body)[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if how == "silent":
                return ended.wait(30)
            return self.wfile.write(data[: len(body) * 9 // 10] if how in ("cut", "dies") else data)

        def log_message(self, *_):
            pass

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd,
        socket.socket() as dead,
    ):
        dead.bind(("127.0.0.1", 0))  # It never listens, so it refuses.
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()

        def mirrors(*behaviours):
            ports = {"dead": dead.getsockname()[1]}
            urls = [f"http://127.0.0.1:{ports.get(b, httpd.server_port)}/{b}" for b in behaviours]
            checksum = hashlib.sha256(body).hexdigest()
            download.PUBLISHED["cifar10"] = download.Published(tuple(urls), len(body), checksum)

        state.mirrors = mirrors
        yield state
        ended.set()
        httpd.shutdown()


def assert_loads():
    data = load_dataset("cifar10", 32)
    np.testing.assert_array_equal(pixels(data.train), TRAIN[0])
    np.testing.assert_array_equal(data.test.labels, TEST[1])


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_the_slow_home_server_comes_last(name):
    *mirrors, home = download.PUBLISHED[name].urls
    assert mirrors and "cs.toronto.edu" in home
    assert all(url.endswith(f"/cifar-{name[5:]}-python.tar.gz") for url in (*mirrors, home))


@pytest.mark.parametrize("first", ["dead", "missing", "wrong", "page", "silent"])
def test_a_bad_mirror_gives_way_to_the_next(server, first, monkeypatch):
    if first == "silent":
        monkeypatch.setattr(download, "_SILENCE_SECONDS", 1)
    server.mirrors(first, "good", "unneeded")
    assert_loads()
    assert load_dataset("cifar10", 16).train.image_size == 16
    assert server.requests == [(first, 0), ("good", 0)][first == "dead" :]


def test_a_cut_connection_resumes_and_shows_progress(server, monkeypatch, caplog):
    monkeypatch.setattr(download, "_SECONDS_BETWEEN_NOTES", 0)
    server.mirrors("cut")
    with caplog.at_level(logging.INFO, "cifar_jax"):
        assert_loads()
    assert server.requests == [("cut", 0), ("cut", server.size * 9 // 10)]
    assert "MB/s" in caplog.text


@pytest.mark.parametrize("later", ["good", "ignores-range"])
def test_a_later_command_continues_from_any_server(server, later):
    server.mirrors("dies")
    with pytest.raises(UserError, match="keeps the"):
        load_dataset("cifar10", 32)
    server.mirrors(later)
    assert_loads()
    assert server.requests[2:] == [(later, server.size * 9 // 10)]


def test_a_damaged_start_does_not_condemn_a_good_server(server):
    server.folder.mkdir(parents=True)
    (server.folder / "cifar10.tar.gz.partial").write_bytes(b"x" * 100)
    server.mirrors("good")
    assert_loads()
    assert server.requests == [("good", 100), ("good", 0)]


def test_a_failed_download_gives_each_reason_and_keeps_no_wrong_bytes(server):
    server.mirrors("dead", "missing", "wrong")
    with pytest.raises(UserError, match=r"(?s)refused.*Not Found.*checksum.*data\.source=PATH"):
        load_dataset("cifar10", 32)
    assert not list(server.folder.glob("cifar10.tar*"))


def test_a_download_of_the_binary_version_is_not_fetched_again(server, tmp_path):
    server.folder.mkdir(parents=True)
    archive(tmp_path / "earlier", binary=True).rename(server.folder / "cifar10.tar.gz")
    server.mirrors("good")
    assert_loads()
    assert server.requests == []
