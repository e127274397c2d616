import shutil
from pathlib import Path

import pytest
from datasets import examples, write_image
from predictions import edited


@pytest.fixture
def project(tiny_run, tmp_path, monkeypatch):
    """A run, the labelled photos that it names as its data, and another copy of them."""
    monkeypatch.chdir(tmp_path)
    images, labels = examples(4, size=8)
    for number, image in enumerate(images):
        write_image(Path(f"data/train/{number}.png"), image)
    rows = "".join(f"{number},{label}\n" for number, label in enumerate(labels))
    Path("data/trainLabels.csv").write_text(f"id,label\n{rows}")
    shutil.copytree("data", "other")
    shutil.copy("data/trainLabels.csv", "sample.csv")
    shutil.copy("data/train/1.png", "photo")
    Path("link.csv").symlink_to("data/trainLabels.csv")
    edited(tiny_run.folders[0].path, Path("run"), data={"source": str(tmp_path / "data")})
    shutil.copytree("run", "second")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("evaluate run --output=data/trainLabels.csv", "belongs to the data"),
        ("evaluate run --output=data/train/../trainLabels.csv", "belongs to the data"),
        ("evaluate run --output=link.csv", "belongs to the data"),
        ("evaluate run --data=other --output=other/trainLabels.csv", "belongs to the data"),
        ("evaluate run --output=run/config.json", "part of the run"),
        ("evaluate run --output=second/checkpoints/new.csv", "part of the run"),
        ("evaluate run --output=x.pdf", "End its name with .csv"),
        ("evaluate run --output=photo/x.csv", "no writable folder"),
        ("predict run --images=data/train --output=data/trainLabels.csv", "belongs to the data"),
        ("predict run --images=data/train/1.png --output=data/train/1.png", "command reads"),
        ("predict run --images=other/train --output=other/trainLabels.csv", "replace the labels"),
        ("predict run --images=photo --output=photo", "command reads"),
        ("predict run --images=photo --output=other/train/1.png", "End its name"),
        ("predict run --images=data --like=sample.csv --output=sample.csv", "command reads"),
        ("export run --format=safetensors --output=run/preprocess.npz", "part of the run"),
        ("export run --format=safetensors --output=run/calibration.json", "part of the run"),
        ("report run --output=data/trainLabels.csv", "End its name"),
    ],
)
def test_an_output_never_replaces_data_or_a_run(project, cli, command, words):
    before = contents(project)
    status, out, err = cli(*command.split())
    assert (status, out) == (1, "")
    assert words in err
    assert contents(project) == before


@pytest.mark.parametrize("name", ["run/answers.csv", "data/submission.csv", "new/OUT.CSV"])
def test_an_earlier_output_is_replaced(project, cli, name):
    for layout, header in (("kaggle", "id,label\n"), ("csv", "path,label,probability\n")):
        flags = ["--images=data/train", f"--format={layout}", f"--output={name}"]
        assert cli("predict", "run", *flags)[0] == 0
        assert Path(name).read_text().startswith(header)
