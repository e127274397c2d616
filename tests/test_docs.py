"""The manual's Python blocks run, its excerpts are the code's own lines, and its links lead on."""

import os
import re
import shutil

import pytest
from datasets import examples, write_image
from tiny import ROOT

import cifar_jax
from cifar_jax.inference.export import export

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: (\w+) -->\n+)?```python\n(.*?)```", re.DOTALL)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the files that the manual speaks of."""
    root = tmp_path_factory.mktemp("project")
    for number, (image, label) in enumerate(zip(*examples(40, classes=2), strict=True)):
        write_image(root / f"photos/{('cat', 'dog')[label]}/{number}.jpg", image)
    for name, image in zip("ab", examples(2, seed=1)[0], strict=True):
        write_image(root / f"new_photos/{name}.jpg", image)
    config = cifar_jax.get_config("digits")
    config.devices = 1  # eight simulated ones take several times as long
    run = cifar_jax.train(config, root / "runs/digits")
    for kind in ("stablehlo", "safetensors", "onnx"):
        export(run, root / f"digits.{kind}", format=kind)
    return root


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_python_blocks_run(page, project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    has_hub = os.environ.get("CIFAR_JAX_TEST_HUB")
    blocks = [code for needs, code in BLOCK.findall(page.read_text()) if has_hub or needs != "hub"]
    if not blocks:
        pytest.skip("CIFAR_JAX_TEST_HUB is not set")
    names = {"__name__": "__main__"}
    for code in blocks:
        exec(compile(code, page.name, "exec"), names)


def test_excerpts_are_the_codes_own_lines():
    def stripped(text):
        return "\n".join(line.strip() for line in text.splitlines())

    code = "".join(
        (ROOT / f"cifar_jax/training/{name}.py").read_text() for name in ("step", "loop")
    )
    excerpts = re.findall(r"```py\n(.*?)```", (ROOT / "docs/step.md").read_text(), re.DOTALL)
    assert excerpts
    assert [excerpt for excerpt in excerpts if stripped(excerpt) not in stripped(code)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{name}#{anchor}"
