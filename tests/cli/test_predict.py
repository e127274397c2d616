import csv
import io

import numpy as np
import pytest
from datasets import pixels, write_image
from predictions import edited

from cifar_jax.cli.prediction_files import inert_cell, submission_cell
from cifar_jax.inference import backend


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
    header, *rows = csv.reader(lines("--format=probabilities"))
    assert header == ["path", *tiny_run.class_names]
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), probabilities, atol=1e-5)


def test_names_stay_text_in_a_spreadsheet(folder, images, tmp_path, cli, monkeypatch):
    run = edited(folder, tmp_path / "run", class_names=[f'=1+{n},"<b>x</b>' for n in range(10)])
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


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["evaluate", "nowhere"], "not a run folder"),
        (["evaluate", "{}", "--checkpoint=9"], "Choose from: best, latest, 1"),
        (["predict", "{}", "--images=nowhere"], "nowhere"),
        (["predict", "{}"], "--images"),
        (["predict", "{}", "--images=.", "--format=kaggle", "--top=2"], "Leave out --top"),
        (["predict", "{}", "--images=.", "--format=probabilities", "--top=2"], "Leave out --top"),
        (["predict", "{}", "--images=.", "--like=a.csv", "--format=csv"], "Leave out --format"),
        (["predict", "{}", "--images=.", "--positive=1"], "Give --like"),
        (["evaluate", "a.onnx", "--checkpoint=latest"], "--checkpoint is for run folders"),
        (["evaluate", "a.onnx", "--precision=float32"], "--precision is for run folders"),
        (["evaluate", "{}", "--model=own:Net"], "No run uses --model=own:Net"),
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


def test_a_negative_class_stays_a_number_in_a_submission(folder, image_files, tmp_path, cli):
    run = edited(folder, tmp_path / "run", class_names=[f"-{n + 1}" for n in range(10)])
    out = cli("predict", run, f"--images={image_files}", "--format=kaggle")[1]
    assert all(-10 <= int(row["label"]) < 0 for row in csv.DictReader(io.StringIO(out)))


def test_only_what_a_spreadsheet_would_run_is_marked():
    for cell in ("-1", "+2.5", "-1e-3", "-.5", "a=b"):
        assert inert_cell(cell) == submission_cell(cell) == cell
    for cell in ("-2+3", "+cmd|'/c calc'!A0", "-SUM(1)", "=1", "@a", " =1", "\t-1"):
        assert inert_cell(cell) == submission_cell(cell) == f"'{cell}"
    assert (inert_cell("-ve"), submission_cell("-ve")) == ("'-ve", "-ve")


def test_unreadable_files_are_all_named_or_skipped(folder, image_files, cli, monkeypatch):
    monkeypatch.setattr(backend, "CHUNK_PIXELS", 4 * 64)
    command = ("predict", folder, f"--images={image_files}", "--format=kaggle")
    header, *whole = cli(*command)[1].splitlines()
    broken = (1, 5, 6, 12)
    for number in broken:
        (image_files / f"{number}.png").write_bytes(b"\x89PNG")
    status, out, err = cli(*command)
    assert (status, out, "--skip-unreadable" in err) == (1, "", True)
    assert all(f"/{number}.png" in err for number in broken)
    status, out, err = cli(*command, "--skip-unreadable")
    kept = [line for number, line in enumerate(whole, 1) if number not in broken]
    assert (status, out.splitlines()) == (0, [header, *kept])
    assert all(f"/{number}.png" in err for number in broken)
    status, _, err = cli("predict", folder, f"--images={image_files}/1.png", "--skip-unreadable")
    assert (status, "None of the images" in err) == (1, True)
