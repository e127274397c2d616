"""Read the HTML pages that the package writes, as text and in a browser."""

import html.parser
import re
import shutil

import pytest

ODD_NAMES = ["<b>x</b>", "=1+1", "$x^$", "猫", "{{ 7 * 7 }}", '"><img src=x>', "long " * 20, *"789"]
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.pieces, self.images = [], []
        self.feed(path.read_text("utf-8").replace("<wbr>", ""))
        self.text = re.sub(r"\s+", " ", " ".join(self.pieces))

    def handle_data(self, data):
        self.pieces.append(data)

    def handle_starttag(self, tag, attributes):
        if tag == "img":
            self.images.append(dict(attributes)["src"])


def check_in_browser(pages):
    """Each page must show its pictures offline, fit the window, and show its names as text."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
        )
        tab, requests, complaints = browser.new_page(offline=True), [], []
        tab.set_default_timeout(300_000)
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        for path, names in pages.items():
            tab.goto(path.as_uri())
            widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert min(widths) > 0
            assert [name for name in names if name not in tab.inner_text("body")] == []
            assert tab.locator("i, u, script, td b, figure b").count() == 0
            assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [url[:5] for url in requests if not url.startswith("data:")] == ["file:"] * len(pages)
    assert not complaints
