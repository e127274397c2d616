"""From awkward files to a trained run, and on to its scores and predictions."""

import numpy as np
from datasets import write_image
from tiny import tiny_config

import cifar_jax


def test_a_faint_mark_at_one_end_of_tall_12_bit_scans_is_learnt(tmp_path):
    labels = np.arange(100) % 2
    scans = np.random.default_rng(0).normal(1100, 6, (100, 64, 16)).astype(np.uint16)
    scans[labels == 1, :16] += 100  # Their top 8 bits, and their central squares, are all alike.
    paths = [tmp_path / "scans" / "ab"[label] / f"{n}.tif" for n, label in enumerate(labels)]
    for path, scan in zip(paths[:80], scans, strict=False):
        write_image(path, scan)
    config = tiny_config({"data.source": tmp_path / "scans", "train.epochs": 12})
    run = cifar_jax.train(config, tmp_path / "run")
    assert run.summary["val_accuracy"] >= 0.9

    new = [write_image(path, scan) for path, scan in zip(paths[80:], scans[80:], strict=True)]
    run = cifar_jax.load(tmp_path / "run")
    np.testing.assert_array_equal(run.predict(new), run.predict(scans[80:]))
    assert (run.predict(new).argmax(1) == labels[80:]).mean() >= 0.9
    val, rest = cifar_jax.evaluate(run), cifar_jax.evaluate(run, data=(scans, labels))
    assert (val.split, len(val.labels)) == ("val", 12)
    assert (rest.split, len(rest.labels)) == ("unseen", 32)
