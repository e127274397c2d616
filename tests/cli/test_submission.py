import csv
import json
from pathlib import Path

import numpy as np
import pytest
from datasets import examples, write_image
from tiny import tiny_flags

import cifar_jax
from cifar_jax.cli.submission import Sample
from cifar_jax.errors import UserError

IMAGES = {Path("test/0.png"): [0.25, 0.75], Path("test/007.JPG"): [0.875, 0.125]}


@pytest.fixture
def submit(tmp_path):
    def run(text, classes=("cat", "dog"), positive=None, images=IMAGES, skipped=()):
        (tmp_path / "sample.csv").write_bytes(text.replace(" / ", "\n").encode())
        sample = Sample.read(tmp_path / "sample.csv", [*images, Path("train/9.png")])
        rows = [(path, np.array(images[path])) for path in sample.images if path not in skipped]
        return " / ".join(map(",".join, sample.lines(rows, sample.filler(classes, positive))))

    return run


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("id,label / 7,cat / 0,cat", "id,label / 7,cat / 0,dog"),
        ("Kind,File / ,007.JPG / ,0.png", "Kind,File / cat,007.JPG / dog,0.png"),
        ("id,dog,cat / 7,0,0 / 0,0,0", "id,dog,cat / 7,0.125,0.875 / 0,0.75,0.25"),
        ("id,p_Dog,p_Cat / 0,0.5,0.5", "id,p_Dog,p_Cat / 0,0.75,0.25"),
        ("id,dog / 7,0 / 0,0", "id,dog / 7,0.125 / 0,0.75"),
        ("\ufeffSample / id;cat;dog\r /  / 0;0,5;0,5\r", "id,cat,dog / 0,0.25,0.75"),
        ("id,label,note, / 7,dog,hard, / 0,dog,,", "id,label,note / 7,cat,hard / 0,dog,"),
        ("007.JPG,cat / 0.png,cat", "007.JPG,cat / 0.png,dog"),
    ],
)
def test_the_sample_decides_header_ids_order_and_kind(submit, sample, expected):
    assert submit(sample) == expected


def test_one_column_of_probabilities(submit):
    halves, expected = "id,target / 7,0.5 / 0,0.5", "id,target / 7,0.125 / 0,0.75"
    assert submit(halves, classes=("0", "1")) == submit(halves, positive="dog") == expected
    assert submit("id,target / 7,0 / 0,0", classes=("0", "1")) == "id,target / 7,0 / 0,1"
    with pytest.raises(UserError, match="--positive=dog"):
        submit(halves)


def test_ids_that_only_their_spelling_tells_apart(submit):
    images = {Path("a/1.png"): [1, 0], Path("b/1.png"): [0, 1], Path("b/01.png"): [1, 0]}
    text = "id,label / b/1.png,{} / a/1,{} / 01,{}"
    assert submit(text.format(*"???"), images=images) == text.format("dog", "cat", "cat")
    with pytest.raises(UserError, match=r"fits both a/1\.png and b/1\.png"):
        submit("id,label / 1,cat", images=images)


def test_a_skipped_image_keeps_its_row(submit):
    lines = submit("id,cat,dog / 7,0.5,0.5 / 0,0.5,0.5", skipped=[Path("test/007.JPG")])
    assert lines == "id,cat,dog / 7,0.5,0.5 / 0,0.25,0.75"


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ("id,label / 7,cat / 8,cat", "line 3: no image has the id '8', and 1 of the 2"),
        ("id,cat,dog,fox / 7,0,0,0", "the run has no class fox"),
        ("id,cat,fox / 7,0,0", "no column for dog"),
        ("id / 7 / 0", "only ids"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(submit, sample, words):
    with pytest.raises(UserError, match=words):
        submit(sample)


def test_from_a_label_table_through_folds_to_a_submission(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = examples(70, classes=3, size=8)
    breeds, ids = np.array(["pug", "boxer", "collie"])[labels], [f"f{n}a" for n in range(70)]
    for name, image in zip(ids, images, strict=True):
        write_image(Path(f"dogs/images/{name}.png"), image)
    table = "".join(f"{name},{breed}\n" for name, breed in zip(ids[:64], breeds, strict=False))
    Path("dogs/labels.csv").write_text(f"image_id,breed\n{table}")
    sample = "".join(f"{name},0.33,0.33,0.33\n" for name in ids[:63:-1])
    Path("dogs/sample_submission.csv").write_text(f"id,pug,collie,boxer\n{sample}")

    changes = {"data.source": "dogs", "data.folds": 2, "devices": 1}
    assert cli(*tiny_flags("cv", changes))[0] == 0
    run = cifar_jax.load("cv", devices=1)
    scores = json.loads(cli("evaluate", "cv", "--json", "--output=oof.csv")[1])
    assert scores["accuracy"] == run.summary["out_of_fold_accuracy"] > 0.9
    rows = list(csv.DictReader(Path("oof.csv").read_text().splitlines()))
    assert [Path(row["image"]).stem for row in rows] == ids[:64]
    matrix = np.array([[float(row[name]) for name in run.class_names] for row in rows])
    for fold in ("fold-0", "fold-1"):
        alone = cifar_jax.evaluate(cifar_jax.load(f"cv/{fold}", devices=1), split="val")
        own = [ids.index(Path(name).stem) for name in alone.names]
        np.testing.assert_allclose(matrix[own], alone.probabilities, atol=1e-5)
    np.testing.assert_array_equal(cifar_jax.evaluate(run).take(np.array([5, 2])), images[[5, 2]])

    out = cli("predict", "cv", "--images=dogs/images", "--like=dogs/sample_submission.csv")[1]
    header, *lines = csv.reader(out.splitlines())
    assert (header, [line[0] for line in lines]) == (["id", "pug", "collie", "boxer"], ids[:63:-1])
    expected = run.predict(images[:63:-1])[:, [run.class_names.index(n) for n in header[1:]]]
    np.testing.assert_allclose(np.array(lines)[:, 1:].astype(float), expected, atol=1e-5)
