import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from pages import Page

import cifar_jax
from cifar_jax.reports.comparison import write_comparison
from cifar_jax.reports.page import write_report
from cifar_jax.runs.folder import RunFolder


def copy(run, folder, **summary):
    shutil.copytree(run.folders[0].path, folder)
    edit(folder / "summary.json", lambda record: record.update(summary))
    return folder


def edit(path, change):
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))


@pytest.fixture
def sweep(tiny_run, tmp_path, monkeypatch):
    """The runs a and b in the current folder. They differ in their rate, and b is unfinished."""
    monkeypatch.chdir(tmp_path)
    copy(tiny_run, tmp_path / "a", test_accuracy=0.5)
    other = copy(tiny_run, tmp_path / "b")
    edit(other / "config.json", lambda record: record["optimizer"].update(learning_rate=0.02))
    (other / "summary.json").unlink()
    return tmp_path


def test_runs_are_compared_by_results_and_differing_settings(tiny_run, sweep, cli):
    assert cli("report", "a", "b")[:2] == (0, "comparison.html\n")
    text = Page(sweep / "comparison.html").text
    assert "Setting 1. a 2. b optimizer.learning_rate 0.01 0.02 Settings that all share" in text
    assert f"b (unfinished) {max(e['val_accuracy'] for e in tiny_run.history):.2%}" in text
    assert "50.00%" in text
    assert [path.name for path in (sweep / "comparison_figures").iterdir()] == ["curves.png"]


def test_curves_are_saved_as_svg_or_pdf(sweep, cli):
    assert cli("report", "a", "b", "--output=both.svg")[:2] == (0, "both.svg\n")
    assert ElementTree.parse(sweep / "both.svg").getroot().tag.endswith("svg")
    assert "2. learning_rate=0.02" in (sweep / "both.svg").read_text("utf-8")
    assert cli("report", "a", "--output=one.PDF")[0] == 0
    assert (sweep / "one.PDF").read_bytes().startswith(b"%PDF")
    assert sorted(path.name for path in sweep.iterdir()) == ["a", "b", "both.svg", "one.PDF"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a b --occlusion", "single run"),
        ("a --output=x.svg --data=digits", "single run"),
        ("a b --output=.", "is a folder"),
        ("a --output=x.png", ".html or .svg or .pdf"),
        ("a b --output=b/config.json", "part of the run"),
        ("a c", "not a run folder"),
    ],
)
def test_a_refused_report_changes_nothing(sweep, cli, arguments, message):
    before = {path: path.stat().st_mtime_ns for path in sweep.rglob("*")}
    status, _, errors = cli("report", *arguments.split())
    assert (status, message in errors) == (1, True), errors
    assert {path: path.stat().st_mtime_ns for path in sweep.rglob("*")} == before


def test_seeds_show_their_mean_and_spread(tiny_run, tmp_path):
    group = tmp_path / "group"
    for seed, accuracy in enumerate((0.5, 0.6, 0.7)):
        copy(tiny_run, group / f"seed-{seed}", test_accuracy=accuracy, test_accuracy_plain=accuracy)
    shutil.copy(group / "seed-0" / "config.json", group)
    edit(group / "config.json", lambda record: record.update(seeds=3))
    assert write_report(cifar_jax.load(group), full=False) == group / "report.html"
    text = Page(group / "report.html").text
    # Student's t for 2 degrees of freedom is 4.303.
    assert "Mean test accuracy 60.00% 95%: 35.2% to 84.8% standard deviation 10.00%" in text
    assert re.search(r"Standard error 0.00% 0.00% 5.77%", text)
    both = write_comparison([RunFolder(group), tiny_run.folders[0]], tmp_path / "b.html")
    assert "60.00% ± 10.00" in Page(both).text
