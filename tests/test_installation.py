"""What the package asks of an installation, and says of one that falls short."""

import os
import tomllib

import pytest
from packaging.requirements import Requirement
from tiny import ROOT

from cifar_jax import parallel

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(("name", "too_old"), [("filelock", "3.13.4"), ("pillow", "11.0.0")])
def test_releases_without_blocking_locks_or_avif_are_excluded(name, too_old):
    (wanted,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == name)
    assert too_old not in wanted.specifier


def test_an_unused_gpu_is_told_of_the_extra_for_older_cards(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(parallel.jax, "default_backend", lambda: "cpu")
        patch.setattr(os.path, "exists", "/dev/nvidia0".__eq__)
        parallel.warn_of_unused_gpu()
    assert '".[cuda12]" for a V100, a P100' in caplog.text
    assert PROJECT["optional-dependencies"]["cuda12"] == ["jax[cuda12]"]


def test_a_gpu_under_windows_is_told_of_wsl(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(parallel.jax, "default_backend", lambda: "cpu")
        patch.setattr(parallel, "os", type("Windows", (), {"name": "nt"}))
        patch.setattr(parallel.shutil, "which", lambda name: name)
        parallel.warn_of_unused_gpu()
    assert "WSL2" in caplog.text
