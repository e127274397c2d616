import csv
import io
import tracemalloc

import jax
import numpy as np
import pytest
from pages import ODD_NAMES, Page, check_in_browser
from PIL import Image
from scipy import ndimage

from cifar_jax.analysis import suspects
from cifar_jax.analysis.audit import audit
from cifar_jax.analysis.copies import find_copies
from cifar_jax.cli.main import main
from cifar_jax.data import Split, fit_images, load_dataset
from cifar_jax.inference import backbone
from cifar_jax.models import create_model
from cifar_jax.models.pretrained import Pretrained

CLASSES = ["=1+1", '"><img src=x>', ODD_NAMES[3]]


def scenes(count, size=48, seed=0):
    """Smooth random pictures, which survive shrinking as photos do."""
    noise = np.random.default_rng(seed).normal(size=(count, size, size, 3))
    smooth = ndimage.gaussian_filter(noise, (0, size / 16, size / 16, 1))
    return (128 + 40 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


def resaved(pixels, size, quality):
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size).save(file, "jpeg", quality=quality)
    return Image.open(file)


def unlabelled(pixels):
    return Split.from_arrays(pixels, np.zeros(len(pixels)))


def clusters(count, classes, width=32):
    generator, labels = np.random.default_rng(0), np.arange(count) % classes
    features = generator.normal(size=(classes, width))[labels]
    return (features + 0.5 * generator.normal(size=features.shape)).astype(np.float32), labels


def test_resized_and_resaved_copies_are_paired_with_their_originals():
    originals = scenes(200)
    forms = [((24, 24), 50), ((36, 30), 30), ((96, 96), 90), ((48, 48), 20)]
    copies = [resaved(originals[row], *forms[row % 4]) for row in range(40)]
    blanks = [np.full((48, 48, 3), value, np.uint8) for value in (250, 255)]
    found = find_copies(unlabelled(fit_images([*originals, *blanks, *copies, originals[7]], 32)))
    assert found.twin.tolist() == [-1] * 202 + [*range(40), 7]
    assert found.similarity[:-1].max() < found.similarity[-1] == 1
    assert len(set(found.group)) == 202
    assert found.group[7] == found.group[209] == found.group[-1]


def test_handwritten_digits_are_alike_but_no_copies(digits):
    assert (find_copies(digits.train).twin >= 0).mean() < 0.005


def test_one_layout_with_other_texture_is_no_copy():
    pixels = np.random.default_rng(0).integers(60, size=(60, 32, 32, 3), dtype=np.uint8)
    for row, image in enumerate(pixels):
        image[8:20, 2 * (row % 10) :][:, :12] = 255
    assert (find_copies(unlabelled(pixels)).twin == -1).all()


def test_changed_labels_come_first_with_their_right_class():
    features, true = clusters(400, 5)
    changed = np.arange(0, 400, 21)
    labels = true.copy()
    labels[changed] = (labels[changed] + 1) % 5
    verdicts = suspects.judge(features, labels, np.arange(400))
    np.testing.assert_array_equal(np.flatnonzero(verdicts.wrong_labels()), changed)
    np.testing.assert_array_equal(verdicts.predicted, true)


def test_no_picture_vouches_for_itself_or_its_copies():
    generator = np.random.default_rng(0)
    features, labels = generator.normal(size=(100, 200)), generator.integers(2, size=100)
    rows = np.arange(300) % 100
    verdicts = suspects.judge(features[rows].astype(np.float32), labels[rows], rows)
    assert abs(np.mean(verdicts.predicted == labels[rows]) - 0.5) < 0.15
    assert not verdicts.wrong_labels().any()  # it knows that it knows nothing


def test_pictures_unlike_every_class_are_outliers_even_if_alike():
    features, labels = clusters(400, 4, width=128)
    features[:8] = np.random.default_rng(1).normal(size=128) + 0.1 * features[:8]
    outliers = np.flatnonzero(suspects.judge(features, labels, np.arange(400)).outliers())
    assert outliers[:8].tolist() == list(range(8))
    assert len(outliers) < 12


def test_memory_does_not_grow_with_pictures_squared_or_times_classes(monkeypatch):
    monkeypatch.setattr(suspects, "_SCORES_AT_ONCE", 2**16)
    features, labels = clusters(8000, 1000)
    images = unlabelled(np.random.default_rng(0).integers(256, size=(8000, 4, 4, 3), dtype="u1"))
    tracemalloc.start()
    try:
        verdicts = suspects.judge(features, labels, find_copies(images).group)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8000 * 1000 * 4
    assert np.mean(verdicts.predicted == labels) > 0.99


@pytest.mark.parametrize(
    ("labels", "unchecked"), [([0], ["0"]), ([0, 0, 0], []), ([0, 0, 0, 1], ["1"])]
)
def test_tiny_sets_and_lone_pictures_raise_no_doubt(labels, unchecked):
    dataset = load_dataset((scenes(len(labels), 16), labels), 16)
    result = audit(dataset, lambda images: np.ones((len(images), 4), np.float32))
    assert result.unchecked == unchecked
    assert not any(result.findings.values())


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """An audit of tinted class folders by a tiny random net, and the source's files before it."""
    source = tmp_path_factory.mktemp("audit") / "<i>"
    tints = 110 * np.eye(3)[np.arange(60) % 3]
    pictures = (scenes(60) / 2 + tints[:, None, None]).astype(np.uint8)
    for row, pixels in enumerate(pictures):
        folder = source / ("train" if row < 45 else "test") / CLASSES[(row + (row == 4)) % 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"<u>{row}.png")
    resaved(pictures[45], (30, 30), 70).save(source / "train" / CLASSES[0] / "small.jpg")
    Image.new("RGB", (9, 9), "white").save(source / "train" / CLASSES[0] / "blank.png")
    (source / "train" / CLASSES[1] / "broken.jpg").write_bytes(b"not a picture")
    before = {path: path.stat().st_mtime_ns for path in source.rglob("*")}

    model = create_model("resnet18", num_classes=1, depths=(1,), widths=(16,), stem_widths=(16,))
    variables = model.init(jax.random.key(0), np.zeros((1, 16, 16, 3), np.float32), train=False)
    tiny = Pretrained(model, variables, np.full(3, 0.4), np.full(3, 0.25), 16, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backbone, "load_pretrained", lambda name, **options: tiny)
        patch.chdir(source.parent)
        main(["audit", source.name, "--image-size=16"])
    return source, before


def test_the_table_has_each_finding_and_the_source_is_as_it_was(audited):
    source, before = audited
    with (source.parent / "audit" / "audit.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:5] == ["path", "label", "finding", "suggestion", "score"]
    kinds = {kind: [row for row in rows if row[2] == kind] for kind in (row[2] for row in rows)}
    assert list(kinds) == ["label", "duplicate", "outlier", "unreadable"]
    first = {kind: found[0][:4] for kind, found in kinds.items()}
    formula, tag, cat = CLASSES
    assert first == {
        "label": [f"train/{cat}/<u>4.png", cat, "label", tag],
        "duplicate": [
            f"train/{formula}/small.jpg",
            f"'{formula}",
            "duplicate",
            f"test/{formula}/<u>45.png",
        ],
        "outlier": [f"train/{formula}/blank.png", f"'{formula}", "outlier", ""],
        "unreadable": [f"train/{tag}/broken.jpg", tag, "unreadable", ""],
    }
    assert [row[5:7] for row in kinds["duplicate"]] == [["train", "test"]]
    for found in kinds.values():
        scores = [float(row[4]) for row in found]
        assert scores == sorted(scores, reverse=True)
    assert {path: path.stat().st_mtime_ns for path in source.rglob("*")} == before


def test_the_page_shows_pictures_and_names_stay_text(audited):
    page = audited[0].parent / "audit" / "audit.html"
    assert "Near-copies 1 1 across splits" in Page(page).text
    check_in_browser({page: ["Audit of <i>", *CLASSES, "<u>4.png", "broken.jpg"]})


def test_a_refused_audit_writes_nothing(audited, tmp_path, cli):
    source, before = audited
    output = f"--output={tmp_path / 'out'}"
    for arguments, message in [
        ([source, f"--output={source / 'train'}"], "Name a folder outside"),
        ([tmp_path / "absent", output], "does not exist"),
        ([source, output, f"--model={tmp_path}"], "has no config.json"),
        ([source, output, "--image-size=5000"], "--image-size"),
    ]:
        status, _, errors = cli("audit", *arguments)
        assert (status, message in errors) == (1, True), errors
    assert not list(tmp_path.iterdir())
    assert set(source.rglob("*")) == set(before)
