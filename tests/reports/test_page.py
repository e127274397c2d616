import dataclasses
import json
import shutil

import flax.linen as nn
import numpy as np
import pytest
from pages import ODD_NAMES, Page, check_in_browser
from PIL import Image
from tiny import tiny_config

import cifar_jax
from cifar_jax.data import Split
from cifar_jax.inference.evaluation import Evaluation, evaluate
from cifar_jax.inference.net import Net
from cifar_jax.metrics import proportion_interval
from cifar_jax.reports.comparison import write_comparison
from cifar_jax.reports.page import write_report
from cifar_jax.runs.folder import RunFolder


def copy(run, folder):
    return shutil.copytree(run.folders[0].path, folder)


def save_digits(path, digits, names):
    rows = np.arange(60)
    np.savez(path, x=digits.train.take(rows), y=digits.train.labels[rows], class_names=names)
    return path


def figures(folder):
    return sorted(path.stem for path in folder.glob("*.png"))


def shown_picture(path):
    with Image.open(path) as image:
        return np.asarray(image)[::16, ::16]


def surest_mistake(answers):
    return np.where(answers.predicted == answers.labels, 0, answers.confidence).argmax()


@pytest.fixture(scope="module")
def odd_report(digits, tmp_path_factory):
    """The full report of a stopped run with odd names, and neither validation nor test images."""
    base = tmp_path_factory.mktemp("odd")
    source, folder = save_digits(base / "<u>.npz", digits, ODD_NAMES), base / "_$x^$ & <i>"
    cifar_jax.train(tiny_config({"data.source": source, "data.validation": 0}), folder)
    RunFolder(folder).forget_ending()
    return write_report(cifar_jax.load(folder), full=True, occlusion=True)


@pytest.fixture(scope="module")
def folds(digits, tmp_path_factory):
    """A run of two folds with its automatic report, and the file that it was trained on."""
    base = tmp_path_factory.mktemp("folds")
    source = save_digits(base / "data.npz", digits, digits.class_names)
    changes = {"data.source": source, "data.folds": 2, "train.epochs": 1, "log.report": True}
    return cifar_jax.train(tiny_config(changes), base / "run"), source


def test_the_full_report_has_every_figure(odd_report):
    saved = figures(odd_report.parent / "figures")
    epochs = [f"{kind}-epoch-00{n}" for kind in ("confusion", "tsne") for n in (1, 2, 3)]
    others = [
        "curves",
        "confusion-train",
        "reliability-train",
        "mistake-01",
        "occlusion-01",
        "inputs-preprocessed",
    ]
    assert {*epochs, *others} <= set(saved)
    shown = Page(odd_report)
    assert len(shown.images) == len(saved)
    assert all(image.startswith("data:image/png;base64,") for image in shown.images)
    for phrase in ("has not finished", "no validation", "60 training images", *ODD_NAMES):
        assert phrase in shown.text


def test_a_browser_shows_it_offline_and_names_stay_text(odd_report, tmp_path):
    name = odd_report.parent.name
    comparison = write_comparison([RunFolder(odd_report.parent)] * 2, tmp_path / "both.html")
    check_in_browser({odd_report: [name, *ODD_NAMES[:6]], comparison: [name]})


def test_the_automatic_report_never_runs_the_net(tiny_run, digits, tmp_path, monkeypatch):
    folder = copy(tiny_run, tmp_path / "run")
    (folder / "figures").mkdir()
    for name in ("tsne-epoch-009.png", "confusion-mine.png"):
        (folder / "figures" / name).touch()
    run = cifar_jax.load(folder)
    answers = evaluate(run)
    answers = dataclasses.replace(answers, names=[f"<i>/{name}</i>" for name in answers.names])
    monkeypatch.delattr(Net, "probabilities")
    text = Page(write_report(run, full=False, evaluation=answers)).text

    summary, correct = run.summary, answers.predicted == answers.labels
    low, high = proportion_interval(correct.sum(), len(correct))
    assert f"Test accuracy {correct.mean():.2%} 95%: {low:.1%} to {high:.1%}" in text
    for label, key in [
        ("Validation accuracy", "val_accuracy"),
        ("Test mean class recall", "test_mean_class_recall"),
        ("Test top-5", "test_top5_accuracy"),
    ]:
        assert f"{label} {summary[key]:.2%} 95%:" in text
    assert f"Best epoch {summary['best_epoch']} of 3" in text
    assert "optimizer.learning_rate 0.01" in text
    assert "confusion-mine" in figures(folder / "figures")
    assert "tsne-epoch-009" not in figures(folder / "figures")

    sure = answers.confidence >= 0.5
    assert (
        f"0% 100.0% {correct.mean():.1%} 50% {sure.mean():.1%} {correct[sure].mean():.1%}" in text
    )
    worst = surest_mistake(answers)
    picture = shown_picture(folder / "figures" / "mistake-01.png")
    np.testing.assert_array_equal(picture, digits.test.take(worst))
    said, true, confidence = answers.predicted[worst], answers.labels[worst], answers.confidence
    assert f"said {said} is {true} {confidence[worst]:.1%} sure <i>/{worst}</i> " in text


def test_a_kill_before_the_report_costs_no_figure(tiny_run, tmp_path):
    killed, whole = copy(tiny_run, tmp_path / "killed"), copy(tiny_run, tmp_path / "whole")
    (whole / "summary.json").unlink()
    for folder in (killed, whole):
        cifar_jax.train(tiny_config({"log.report": True}), folder)
    assert len(Page(killed / "report.html").images) == 24
    assert Page(killed / "report.html").images == Page(whole / "report.html").images


def test_folds_show_confusion_and_mistakes_out_of_fold(folds, digits):
    run, _ = folds
    folder = run.folders[0].path
    parts = [evaluate(cifar_jax.load(fold.path), split="val") for fold in run.member_folders]
    wrong = sum((part.predicted != part.labels).sum() for part in parts)
    text = Page(folder / "report.html").text
    assert f"Out-of-fold accuracy {1 - wrong / 60:.2%} 95%:" in text
    assert f"On 60 out-of-fold images: accuracy {1 - wrong / 60:.2%}" in text
    assert f"21 of {wrong}, each with" in text
    assert {"confusion-val", "reliability-val"} <= set(figures(folder / "figures"))
    part = max(parts, key=lambda part: part.confidence[surest_mistake(part)])
    original = digits.train.take(int(part.names[surest_mistake(part)]))
    np.testing.assert_array_equal(shown_picture(folder / "figures" / "mistake-01.png"), original)


def test_without_its_data_a_report_keeps_its_answers(folds, tmp_path, cli):
    run, source = folds
    fold = shutil.copytree(run.member_folders[0].path, tmp_path / "fold")
    automatic = Page(fold / "report.html")
    moved = source.rename(tmp_path / "moved.npz")
    try:
        assert cli("report", fold, "--occlusion")[0] == 0
        assert "data could not be read" in Page(fold / "report.html").text
        assert set(automatic.images) < set(Page(fold / "report.html").images)

        (fold / "summary.json").write_text(json.dumps({**RunFolder(fold).summary(), "step": 9}))
        assert cli("report", fold, f"--output={tmp_path / 'page.html'}")[0] == 0
        assert figures(tmp_path / "page_figures") == ["curves"]
        status, _, errors = cli("report", fold, f"--data={source}")
        assert (status, "does not exist" in errors) == (1, True)
    finally:
        moved.rename(source)


def focal(logits, targets):
    return -(targets * nn.log_softmax(logits) * (1 - nn.softmax(logits))).sum(-1)


def test_a_run_on_arrays_with_its_own_parts_reports_without_them(digits, tmp_path, cli):
    images, labels = digits.train.take(np.arange(60)), digits.train.labels[:60]
    config = tiny_config({"train.epochs": 1, "log.report": True})
    options = {"loss": focal, "augment": lambda key, x: 1 - x}
    cifar_jax.train(config, tmp_path / "run", data=(images, labels), **options)
    page = tmp_path / "run" / "report.html"
    automatic = Page(page).images
    assert "confusion-val" in figures(page.parent / "figures")
    assert cli("report", page.parent)[0] == 0
    assert "given as arrays" in Page(page).text
    assert Page(page).images == automatic

    np.savez(tmp_path / "data.npz", x=images, y=labels)
    assert cli("report", page.parent, f"--data={tmp_path / 'data.npz'}")[0] == 0
    assert "does not run your own augmentation" in Page(page).text


def test_answers_are_kept_only_while_the_data_is_the_same(folds, digits, tmp_path, monkeypatch):
    run, source = folds
    run, before = cifar_jax.load(copy(run, tmp_path / "run")), source.read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(Net, "probabilities")
        assert "On 60 out-of-fold images" in Page(write_report(run, full=True)).text
    try:
        np.savez(source, x=digits.train.take(np.arange(59)), y=digits.train.labels[:59])
        assert "On 59 out-of-fold images" in Page(write_report(run, full=True)).text
    finally:
        source.write_bytes(before)


def test_a_fitted_head_has_no_curves(tiny_run, tmp_path):
    run = cifar_jax.load(copy(tiny_run, tmp_path / "run"))
    run.folders[0].write_history([{**run.history[0], "epoch": 0, "step": 0}])
    assert "Only the head has been fitted" in Page(write_report(run, full=False)).text
    assert "curves" not in figures(tmp_path / "run" / "figures")


class Headless(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images, *, train):
        return images.reshape(len(images), -1)[:, 90:100]


def test_a_model_without_features_loses_only_tsne(tiny_run, tmp_path):
    own = tiny_run.members[0]._replace(
        backend=dataclasses.replace(tiny_run.nets[0], model=Headless())
    )
    write_report(
        dataclasses.replace(tiny_run, members=(own,)), full=True, output=tmp_path / "a.html"
    )
    kinds = {name.split("-")[0] for name in figures(tmp_path / "a_figures")}
    assert kinds == {"curves", "confusion", "reliability", "mistake", "inputs"}


@pytest.mark.parametrize("count", [2, 130])
def test_any_number_of_classes_and_no_matrix_of_probabilities(tiny_run, tmp_path, count):
    run = cifar_jax.load(copy(tiny_run, tmp_path / "run"))
    run = dataclasses.replace(run, classes=tuple(map(str, range(count))))
    run.folders[0].write_history(run.history[:1])
    labels = np.arange(2 * count) % count
    images = Split.from_arrays(np.zeros((len(labels), 8, 8, 3), np.uint8), labels)
    perfect = Evaluation.of("test", images, np.eye(count)[labels])
    perfect = dataclasses.replace(perfect, probability_chunks=None)
    text = Page(write_report(run, full=False, evaluation=perfect)).text
    assert "every test image was classified correctly" in text
    assert text.count("2 100.0% 100.0%") == count
    assert ("Test top-5" in text) == ("120 classes of lowest recall" in text) == (count == 130)
