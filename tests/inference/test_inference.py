import csv
import dataclasses
import io
import json
import shutil

import numpy as np
import pytest
from datasets import pixels, write_image, write_npz
from tiny import ROOT, tiny_config

import cifar_jax
from cifar_jax.config import recipes
from cifar_jax.errors import UserError
from cifar_jax.inference import net
from cifar_jax.parallel import Devices


@pytest.fixture
def folder(tiny_run):
    return tiny_run.folders[0].path


@pytest.fixture
def images(digits):
    return pixels(digits.test)[:103]


@pytest.fixture
def image_files(images, tmp_path):
    for number, image in enumerate(images[:12], 1):
        write_image(tmp_path / "test" / f"{number}.png", image)
    return tmp_path / "test"


def renamed(folder, copy, names):
    record = json.loads((shutil.copytree(folder, copy) / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({**record, "class_names": names}))
    return copy


def test_predict_is_the_model_on_the_preprocessed_images(tiny_run, images):
    logits = np.array(
        tiny_run.model.apply(tiny_run.variables, tiny_run.preprocess(images), train=False)
    )
    softmax = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    np.testing.assert_allclose(tiny_run.predict(images), softmax, atol=1e-5)
    head = tiny_run.variables["params"]["head"]
    np.testing.assert_allclose(
        tiny_run.features(images) @ head["kernel"] + head["bias"], logits, atol=1e-4
    )
    assert tiny_run.predict(images[:0]).shape == (0, 10)


@pytest.mark.parametrize(("devices", "rows"), [(1, 8), (3, 16), (8, 1024)])
def test_every_image_counts_once_on_any_devices(tiny_run, digits, monkeypatch, devices, rows):
    split = digits.test.subset(np.arange(103))
    expected = np.stack([tiny_run.predict(image[None])[0] for image in pixels(split)])
    monkeypatch.setattr(net, "CPU_BATCH_PIXELS", rows * 64)
    member = dataclasses.replace(tiny_run.nets[0], devices=Devices.select(devices))
    result = cifar_jax.inference.evaluation.evaluate_split(cifar_jax.Run.of(member), "test", split)
    assert result.scores["count"] == 103
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-5)
    assert member.score(split)["accuracy"] == (expected.argmax(-1) == split.labels).mean()


def test_views_and_runs_combine_by_mean_or_one_median(tiny_run, folder, images, tmp_path):
    plain, mirrored = tiny_run.predict(images), tiny_run.predict(images[:, :, ::-1])
    both = cifar_jax.load(folder, views="mirror").predict(images)
    np.testing.assert_allclose(both, (plain + mirrored) / 2, atol=1e-6)

    backwards = renamed(folder, tmp_path / "backwards", tiny_run.class_names[::-1])
    median = np.median([plain, mirrored, plain[:, ::-1], mirrored[:, ::-1]], axis=0)
    ensemble = cifar_jax.load([folder, backwards], views="mirror", combine="median")
    np.testing.assert_allclose(
        ensemble.predict(images), median / median.sum(-1, keepdims=True), atol=1e-5
    )


def test_confident_images_skip_the_other_views(tiny_run, folder, images):
    run = cifar_jax.load(folder, views="shifts")
    plain, full = tiny_run.predict(images), run.predict(images)
    run.config.predict.confident = float(np.quantile(plain.max(-1), 0.41))
    sure = plain.max(-1, keepdims=True) >= run.config.predict.confident
    np.testing.assert_allclose(run.predict(images), np.where(sure, plain, full), atol=1e-5)


def test_an_ensemble_needs_the_same_classes(folder, tmp_path):
    other = renamed(folder, tmp_path / "other", [*"012345678", "cat"])
    with pytest.raises(UserError, match=r"different classes.*cat"):
        cifar_jax.load([folder, other])


def test_runs_with_different_classes_can_still_be_compared(folder, tmp_path, cli):
    other = renamed(folder, tmp_path / "other", [*"012345678", "cat"])
    assert cli("report", folder, other, f"--output={tmp_path / 'both.html'}")[0] == 0
    assert "other" in (tmp_path / "both.html").read_text()


def test_evaluate_matches_the_summary_and_lists_each_image(tiny_run, folder, cli, tmp_path):
    status, out, _ = cli("evaluate", folder, "--json", f"--output={tmp_path / 'out.csv'}")
    scores, rows = (
        json.loads(out),
        list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines())),
    )
    assert (status, scores["count"]) == (0, len(rows))
    assert scores["accuracy"] == tiny_run.summary["test_accuracy"]
    assert scores["accuracy"] == np.mean([row["predicted"] == row["true"] for row in rows])
    validation = json.loads(cli("evaluate", folder, "--json", "--split=val")[1])
    assert validation["accuracy"] == tiny_run.summary["val_accuracy"]


def test_other_data_is_matched_by_class_name(tiny_run, digits, images, tmp_path):
    labels = digits.test.labels[:103]
    write_npz(tmp_path / "a.npz", (images, 9 - labels), class_names=list("9876543210"))
    accuracy = cifar_jax.evaluate(tiny_run, str(tmp_path / "a.npz")).scores["accuracy"]
    assert accuracy == (tiny_run.predict(images).argmax(-1) == labels).mean()
    write_npz(tmp_path / "b.npz", (images, labels), class_names=[*"012345678", "cat"])
    with pytest.raises(UserError, match="does not know: cat"):
        cifar_jax.evaluate(tiny_run, str(tmp_path / "b.npz"))


def test_each_format_gives_each_file_its_own_label_in_id_order(
    tiny_run, folder, images, image_files, cli
):
    probabilities = tiny_run.predict(images[:12])
    ranked = np.argsort(-probabilities)

    def lines(*flags):
        return cli("predict", folder, f"--images={image_files}", *flags)[1].splitlines()

    assert lines("--format=kaggle") == [
        "id,label",
        *(f"{n},{r[0]}" for n, r in enumerate(ranked, 1)),
    ]
    assert lines("--format=miniplaces")[11] == "test/12.png " + " ".join(map(str, ranked[11, :5]))
    assert lines("--format=miniplaces-names", "--top=2")[0] == "test/1.png\t{}\t{}".format(
        *ranked[0]
    )
    header, first, *_ = csv.reader(lines("--top=2"))
    assert header == ["path", "label", "probability", "label_2", "probability_2"]
    assert first[:2] == [str(image_files / "1.png"), str(ranked[0, 0])]
    assert float(first[4]) == pytest.approx(probabilities[0, ranked[0, 1]], rel=1e-4)


def test_names_stay_text_in_a_spreadsheet(folder, images, tmp_path, cli, monkeypatch):
    run = renamed(folder, tmp_path / "run", [f'=1+{n},"<b>x</b>' for n in range(10)])
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "@SUM(1).png", images[0])
    _, (path, label, _) = csv.reader(io.StringIO(cli("predict", run, "--images=@SUM(1).png")[1]))
    assert path == "'@SUM(1).png"
    assert label.startswith("'=1+")
    assert label.endswith(',"<b>x</b>')


def test_a_corrupt_image_is_named_and_spares_the_old_output(folder, image_files, tmp_path, cli):
    (image_files / "7.png").write_bytes(b"\x89PNG")
    output = tmp_path / "out.csv"
    output.write_text("earlier")
    status, _, err = cli("predict", folder, f"--images={image_files}", f"--output={output}")
    assert (status, "7.png" in err, output.read_text()) == (1, True, "earlier")


def test_loading_imports_a_users_model_only_when_named(tmp_path, images):
    config = tiny_config({"train.max_steps": 2})
    recipes.override(config, {"model.name": "own_models:Plain"})
    expected = cifar_jax.train(config, tmp_path).predict(images)
    with pytest.raises(UserError, match="--model=own_models:Plain"):
        cifar_jax.load(tmp_path)
    run = cifar_jax.load(tmp_path, model="own_models:Plain")
    np.testing.assert_array_equal(run.predict(images), expected)
    assert run.features(images).shape == (103, 16)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["evaluate", "nowhere"], "not a run folder"),
        (["evaluate", "{}", "--checkpoint=9"], "Choose from: best, latest, 1"),
        (["predict", "{}", "--images=nowhere"], "nowhere"),
        (["predict", "{}"], "--images"),
        (["evalute", "{}"], "Did you mean evaluate?"),
    ],
)
def test_mistakes(folder, cli, arguments, words):
    status, out, err = cli(*(argument.format(folder) for argument in arguments))
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert words in err


def test_list(cli):
    out = cli("list")[1]
    assert all(word in out for word in ("vgg_bn_drop", "gooey", "periscope_slim", "x cpu"))


@pytest.mark.parametrize(
    "kept", sorted((ROOT / "tests/released").glob("format-*")), ids=lambda p: p.name
)
def test_a_released_run_predicts_the_same_and_resumes(kept, images, tmp_path):
    run = cifar_jax.load(shutil.copytree(kept / "run", tmp_path / "run"))
    expected = json.loads((kept / "probabilities.json").read_text())
    np.testing.assert_allclose(run.predict(images[: len(expected)]), expected, atol=1e-4)
    before = run.history
    run.config.train.max_steps = 0
    assert cifar_jax.train(run.config, tmp_path / "run").history[:-1] == before
