"""Run folders that earlier releases wrote, with what those releases made of them."""

import json
import shutil

import numpy as np
import pytest
from datasets import pixels
from tiny import ROOT, snapshot

import cifar_jax
from cifar_jax.config.overrides import override

KEPT = sorted((ROOT / "tests/released").glob("format-*/*"))


@pytest.mark.parametrize("kept", KEPT, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_run_predicts_the_same_keeps_its_hold_out_and_resumes(kept, digits, tmp_path):
    folder = shutil.copytree(kept / "run", tmp_path / "run")
    expected, before = json.loads((kept / "expected.json").read_text()), snapshot(folder)
    images = pixels(digits.test)[: len(expected["probabilities"])]
    run = cifar_jax.load(folder)
    np.testing.assert_allclose(run.predict(images), expected["probabilities"], atol=1e-4)
    held_out = sorted(map(int, cifar_jax.evaluate(run, split="val").names))
    assert held_out == expected.get("held_out", held_out)
    assert snapshot(folder) == before

    config, histories = run.config, [each.history() for each in run.member_folders]
    if "recipe" in expected:  # by the command that began it
        config = cifar_jax.get_config(expected["recipe"])
        # Format 1 let SGD be given a momentum, and ignored it.
        override(config, {k: v for k, v in expected["overrides"].items() if "momentum" not in k})
    config.train.max_steps = 0
    resumed = cifar_jax.train(config, folder)
    for member, history in zip(resumed.member_folders, histories, strict=True):
        whole = [epoch for epoch in history if not epoch.get("partial")]
        assert member.history()[: len(whole)] == whole
        assert member.history()[-1]["epoch"] == config.train.epochs
    assert sorted(map(int, cifar_jax.evaluate(resumed, split="val").names)) == held_out
    if "resumed_probabilities" in expected:  # nothing in these runs is random but the order
        latest = cifar_jax.load(folder, checkpoint="latest").predict(images)
        np.testing.assert_allclose(latest, expected["resumed_probabilities"], atol=2e-3)
