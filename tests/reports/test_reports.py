import dataclasses
import html.parser
import json
import re
import shutil

import flax.linen as nn
import matplotlib
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as reference

import cifar_jax
from cifar_jax.data import load_dataset
from cifar_jax.inference.classifier import Classifier
from cifar_jax.inference.evaluation import Evaluation, evaluate
from cifar_jax.reports import classes, drawing, embedding, page, pictures
from cifar_jax.reports.page import write_report

ODD_NAMES = ["<b>x</b>", "=1+1", "$x^$", "猫", "{{ 7 * 7 }}", '"><img src=x>', "long " * 20, *"789"]
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.pieces, self.images = [], []
        self.feed(path.read_text("utf-8"))
        self.text = re.sub(r"\s+", " ", " ".join(self.pieces))

    def handle_data(self, data):
        self.pieces.append(data)

    def handle_starttag(self, tag, attributes):
        if tag == "img":
            self.images.append(dict(attributes)["src"])


def copy(run, folder, **summary):
    shutil.copytree(run.folders[0].path, folder)
    edit(folder / "summary.json", lambda record: record.update(summary))
    return folder


def edit(path, change):
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))


def move_to_data(folder, source, **data):
    """Make it a run that was trained on `source`."""
    dataset = load_dataset(str(source), 8)

    def change(record):
        record["data"].update(source=str(source), **data)
        record["class_names"] = dataset.class_names
        record["fingerprints"]["data.source"] = dataset.fingerprint

    edit(folder / "config.json", change)


def save_digits(path, digits, names):
    rows = np.arange(60)
    np.savez(path, x=digits.train.take(rows), y=digits.train.labels[rows], class_names=names)
    return path


def figures(folder):
    return sorted(path.stem for path in folder.glob("*.png"))


@pytest.fixture(scope="module")
def odd_report(tiny_run, digits, tmp_path_factory):
    """The full report of a stopped run with odd names, and neither validation nor test images."""
    base = tmp_path_factory.mktemp("odd")
    folder = copy(tiny_run, base / "_$x^$ & <i>")
    move_to_data(folder, save_digits(base / "<u>.npz", digits, ODD_NAMES), validation=0.0)
    (folder / "summary.json").unlink()
    run = cifar_jax.load(folder)
    unvalidated = [{k: None if "val_" in k else v for k, v in e.items()} for e in run.history]
    run.folders[0].write_history(unvalidated)
    return write_report(run, full=True, occlusion=True)


def test_the_full_report_has_every_figure(odd_report):
    saved = figures(odd_report.parent / "figures")
    epochs = [f"{kind}-epoch-00{n}" for kind in ("confusion", "tsne") for n in (1, 2, 3)]
    others = ["curves", "confusion-train", "mistake-01", "occlusion-01", "inputs-preprocessed"]
    assert {*epochs, *others} <= set(saved)
    shown = Page(odd_report)
    assert len(shown.images) == len(saved)
    assert all(image.startswith("data:image/png;base64,") for image in shown.images)
    for phrase in ("has not finished", "no validation", "60 training images", *ODD_NAMES):
        assert phrase in shown.text


def test_a_browser_shows_it_offline_and_names_stay_text(odd_report, tiny_run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    both = cifar_jax.load([odd_report.parent] * 2)
    comparison = write_report(both, full=True, output=tmp_path / "both.html")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
        )
        tab, requests, complaints = browser.new_page(offline=True), [], []
        tab.set_default_timeout(300_000)
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        for path, names in ((odd_report, ODD_NAMES[:6]), (comparison, [])):
            tab.goto(path.as_uri())
            widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert min(widths) > 0
            assert all(name in tab.inner_text("body") for name in [odd_report.parent.name, *names])
            assert tab.locator("i, u, script, td b, figure b").count() == 0
            assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [url[:5] for url in requests if not url.startswith("data:")] == ["file:"] * 2
    assert not complaints


def test_the_automatic_report_never_runs_the_net(tiny_run, digits, tmp_path, monkeypatch):
    folder = copy(tiny_run, tmp_path / "run")
    (folder / "figures").mkdir()
    for name in ("tsne-epoch-009.png", "mine.png"):
        (folder / "figures" / name).touch()
    answers = evaluate(tiny_run)
    answers = dataclasses.replace(answers, names=[f"<i>/{name}</i>" for name in answers.names])
    monkeypatch.delattr(Classifier, "_apply")
    text = Page(write_report(cifar_jax.load(folder), full=False, evaluation=answers)).text

    summary = tiny_run.summary
    assert f"Test accuracy {summary['test_accuracy']:.2%}" in text
    assert f"Validation accuracy {summary['val_accuracy']:.2%}" in text
    assert f"Best epoch {summary['best_epoch']} of 3" in text
    assert "optimizer.learning_rate 0.01" in text
    assert "mine" in figures(folder / "figures")
    assert "tsne-epoch-009" not in figures(folder / "figures")

    confidence = answers.probabilities.max(-1) * (
        answers.probabilities.argmax(-1) != answers.labels
    )
    worst = confidence.argmax()
    with Image.open(folder / "figures" / "mistake-01.png") as image:
        np.testing.assert_array_equal(np.asarray(image)[::16, ::16], digits.test.take(worst))
    said, true = answers.probabilities[worst].argmax(), answers.labels[worst]
    assert f"said {said} is {true} {confidence[worst]:.1%} sure <i>/ {worst}</ i> " in text


def test_without_its_data_a_report_keeps_the_curves(tiny_run, digits, tmp_path, cli):
    folder = copy(tiny_run, tmp_path / "run")
    source = save_digits(tmp_path / "gone.npz", digits, tiny_run.class_names)
    move_to_data(folder, source)
    source.unlink()
    assert cli("report", folder, f"--output={tmp_path / 'page.html'}")[0] == 0
    assert "data could not be read" in Page(tmp_path / "page.html").text
    assert figures(tmp_path / "page_figures") == ["curves"]
    assert not (folder / "report.html").exists()
    status, _, errors = cli("report", folder, f"--data={source}")
    assert status == 1
    assert "does not exist" in errors


class Headless(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images, *, train):
        return images.reshape(len(images), -1)[:, 90:100]


def test_a_model_without_features_loses_only_tsne(tiny_run, tmp_path):
    own = dataclasses.replace(tiny_run.members[0], model=Headless())
    write_report(
        dataclasses.replace(tiny_run, members=(own,)), full=True, output=tmp_path / "a.html"
    )
    kinds = {name.split("-")[0] for name in figures(tmp_path / "a_figures")}
    assert kinds == {"curves", "confusion", "mistake", "inputs"}


@pytest.mark.parametrize("count", [2, 130])
def test_any_number_of_classes_and_one_epoch(tiny_run, tmp_path, count):
    folder, labels = copy(tiny_run, tmp_path / "run"), np.arange(2 * count) % count
    pixels = np.zeros((len(labels), 8, 8, 3), np.uint8)
    np.savez(tmp_path / "data.npz", x=pixels, y=labels, x_test=pixels, y_test=labels)
    move_to_data(folder, tmp_path / "data.npz")
    run = cifar_jax.load(folder)
    run.folders[0].write_history(run.history[:1])
    perfect = Evaluation("test", list(map(str, labels)), labels, np.eye(count)[labels])
    text = Page(write_report(run, full=False, evaluation=perfect)).text
    assert "every test image was classified correctly" in text
    assert text.count("2 100.0% 100.0%") == count
    assert ("Test top-5" in text) == ("120 classes of lowest recall" in text) == (count == 130)


def test_runs_are_compared_by_results_and_differing_settings(tiny_run, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy(tiny_run, tmp_path / "a", test_accuracy=0.5)
    other = copy(tiny_run, tmp_path / "b")
    edit(other / "config.json", lambda record: record["optimizer"].update(name="sgd"))
    (other / "summary.json").unlink()
    assert cli("report", "a", "b")[:2] == (0, "comparison.html\n")
    text = Page(tmp_path / "comparison.html").text
    assert "Setting 1. a 2. b optimizer.name adam sgd Settings that all share" in text
    assert f"b (unfinished) {tiny_run.summary['val_accuracy']:.2%}" in text
    assert "50.00%" in text
    assert figures(tmp_path / "comparison_figures") == ["curves"]
    assert "single run" in cli("report", "a", "b", "--occlusion")[2]
    assert "is a folder" in cli("report", "a", "b", "--output=.")[2]


def test_seeds_show_their_mean_and_spread(tiny_run, tmp_path):
    group = tmp_path / "group"
    for seed, accuracy in enumerate((0.5, 0.6, 0.7)):
        copy(tiny_run, group / f"seed-{seed}", test_accuracy=accuracy, test_accuracy_plain=accuracy)
    shutil.copy(group / "seed-0" / "config.json", group)
    assert write_report(cifar_jax.load(group), full=False) == group / "report.html"
    text = Page(group / "report.html").text
    assert "Mean test accuracy 60.00% standard deviation 10.00%" in text
    assert re.search(r"Standard error 0.00% 0.00% 5.77%", text)
    both = cifar_jax.load([group, tiny_run.folders[0].path])
    assert "60.00% ± 10.00" in Page(write_report(both, full=True, output=tmp_path / "b.html")).text


def test_class_scores_agree_with_scikit_learn():
    labels, predicted = np.random.default_rng(0).integers([[5], [4]], size=(2, 200))
    options = {"labels": range(6), "average": None, "zero_division": np.nan}
    precision, recall, _, sizes = reference.precision_recall_fscore_support(
        labels, predicted, **options
    )
    scores = classes.class_scores(labels, predicted, 6)
    assert [score.number for score in scores] == np.argsort(recall).tolist()
    expected = np.stack([range(6), sizes, recall, precision], -1)
    np.testing.assert_allclose(np.array(sorted(scores), float), expected)

    shares = reference.confusion_matrix(labels, predicted, normalize="true")
    drawn = np.array([0, 3, 4])
    np.testing.assert_allclose(
        classes.confusion_shares(labels, predicted, drawn), shares[drawn][:, drawn]
    )
    counts = reference.confusion_matrix(labels, predicted) * (1 - np.eye(5))
    first = classes.commonest_confusions(labels, predicted)[0]
    assert first.images == counts[first.true, first.predicted] == counts.max()
    assert first.share == pytest.approx(shares[first.true, first.predicted])


def test_certain_mistakes_are_ranked_by_the_true_class():
    probabilities = np.float32([[1, 1e-9], [0.6, 0.4], [1, 1e-20], [0, 1]])
    answers = Evaluation("test", [], np.ones(4, int), probabilities)
    assert pictures.worst_mistakes(answers, 9).tolist() == [2, 0, 1]


def test_tsne_keeps_clusters_apart_and_survives_dead_features():
    labels = np.arange(40) % 2
    points = embedding.embed(np.random.default_rng(0).normal(labels[:, None] * 9, size=(40, 64)))
    nearest = np.linalg.norm(points[:, None] - points, axis=-1).argsort()[:, 1]
    np.testing.assert_array_equal(labels[nearest], labels)
    assert np.isfinite(embedding.embed(np.zeros((40, 64)))).all()
    assert page.start_middle_end([1, 8, 16, 19, 24, 30]) == {1, 16, 30}


def test_drawing_leaves_the_users_matplotlib_alone():
    labels = drawing.class_labels(ODD_NAMES)
    assert labels[:4] == ["<b>x</b>", "=1+1", "$x^$", "#3"]
    assert len(labels[6]) == drawing.LONGEST_LABEL
    with matplotlib.rc_context({"text.usetex": True}):
        assert classes.draw_confusion(np.eye(10), labels, "$^$").startswith(b"\x89PNG")
        assert matplotlib.rcParams["text.usetex"]
