"""Downloading, against a stand-in for Hugging Face on the loopback address."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONFIG = json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}).encode()
REFUSALS = {"unknown": (401, "RepoNotFound"), "empty": (404, "EntryNotFound"), "blocked": (403, "")}

# The client reads its address and its cache's place on import, so it runs in a process of its own.
READ = """
import sys, time
from cifar_jax.errors import UserError
from cifar_jax.models.hub import read_config
time.sleep = lambda seconds: None  # between the client's attempts
for name in sys.argv[1:]:
    try:
        print(read_config(name)["architecture"])
    except UserError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        status, code = REFUSALS.get(self.path.split("/")[2], (200, ""))
        self.send_response(status)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": '"tag"', "X-Error-Code": code}
        for key, value in (headers | {"Content-Length": len(CONFIG)}).items():
            self.send_header(key, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read(hub, home, *names):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
    environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-c", READ, *names]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_file_is_downloaded_once_and_then_read_without_any_request(hub, tmp_path):
    assert read(hub, tmp_path, "timm/known") == ["resnet18"]
    assert "/timm/known/resolve/main/config.json" in hub.requests
    hub.requests.clear()
    assert read(hub, tmp_path, "timm/known") == ["resnet18"]
    assert hub.requests == []


def test_unknown_ids_name_the_remedy(hub, tmp_path):
    unknown, path, empty, blocked = read(
        hub, tmp_path, "timm/unknown", "./no/such/folder", "timm/empty", "timm/blocked"
    )
    assert "timm/unknown is neither a folder nor a model" in unknown
    assert "./no/such/folder is neither a folder nor a model" in path
    assert "has no config.json for timm/empty" in empty
    assert "403" in blocked


def test_without_a_network_the_error_says_how_to_do_without(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    (message,) = read(hub, tmp_path, "timm/known")
    assert "timm/known is not on this machine" in message
    assert "in a folder" in message
