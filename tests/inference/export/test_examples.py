"""The script and the page that use an exported file give the package's own answers."""

import dataclasses
import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import ROOT

from cifar_jax.data import Decoding
from cifar_jax.inference.export import export
from cifar_jax.inference.run import Run

NAMES = ("<b>zero</b>", "猫", *"23456789")


@pytest.fixture(scope="module")
def photos(digits, tmp_path_factory):
    """Tall, wide, turned by EXIF, and half transparent."""
    folder = tmp_path_factory.mktemp("photos")
    tall, wide, turned, clear = map(Image.fromarray, digits.test.take(np.arange(4)))
    tall.resize((20, 31)).save(folder / "tall.png")
    wide.resize((48, 33)).save(folder / "wide.jpg")
    (exif := Image.Exif())[0x0112] = 6
    turned.resize((30, 41)).rotate(90, expand=True).save(folder / "turned.jpg", exif=exif)
    clear.putalpha(Image.fromarray(np.tri(8, k=5, dtype=bool)))
    clear.save(folder / "clear.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module", params=["stretch", "pad", "crop"])
def site(request, tiny_run, photos, tmp_path_factory):
    """A copy of the page's folder with a model in it, and the photos' right probabilities."""
    folder = tmp_path_factory.mktemp("site")
    for name in ("index.html", "classifier.js"):
        shutil.copy(ROOT / "examples" / "browser" / name, folder)
    changes = {"decoding": Decoding(8, request.param), "class_names": NAMES, "temperature": 2.0}
    run = Run.of(dataclasses.replace(tiny_run.nets[0], **changes))
    export(run, folder / "model.onnx", format="onnx")
    return folder, run.predict(photos)


def test_the_script(site, photos):
    folder, expected = site
    command = [sys.executable, ROOT / "examples/onnx_predict.py", folder / "model.onnx", *photos]
    lines = subprocess.check_output(command, text=True, timeout=300).splitlines()
    for line, probabilities in zip(lines, expected, strict=True):
        _, name, share = line.split("\t")
        assert name == NAMES[probabilities.argmax()]
        assert float(share) == pytest.approx(probabilities.max(), abs=1e-4)


@pytest.fixture(scope="module")
def browser():
    if "CIFAR_JAX_TEST_NODE_MODULES" not in os.environ:
        pytest.skip("CIFAR_JAX_TEST_NODE_MODULES does not name a folder with onnxruntime-web")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def test_the_page(browser, site, photos):
    folder, expected = site
    (folder / "node_modules").symlink_to(Path(os.environ["CIFAR_JAX_TEST_NODE_MODULES"]).resolve())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        for photo, probabilities in zip(photos, expected, strict=True):
            page.set_input_files("input", photo)
            page.get_by_text(photo.name).wait_for(timeout=120_000)
            names = page.locator("td:first-child").all_text_contents()
            shares = page.locator("meter").evaluate_all("all => all.map(one => one.value)")
            assert names == [NAMES[number] for number in np.argsort(-probabilities)[:5]]
            np.testing.assert_allclose(shares, np.sort(probabilities)[:-6:-1], atol=1e-3)
        page.set_input_files("input", folder / "index.html")
        page.get_by_text("index.html is not an image").wait_for()
        server.shutdown()
