import shutil
import subprocess
import sys

import pytest
from tiny import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def make(target, python, venv):
    command = ["make", target, f"PYTHON={python}", f"VENV={venv}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_an_old_python_is_refused_first_and_its_environment_does_not_spoil_a_retry(tmp_path):
    old, venv = shutil.which("false"), tmp_path / "venv"  # it fails the check of the version
    assert "Python 3.11 or later" in make("demo", old, venv).stderr
    assert not venv.exists()
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/python").symlink_to(old)
    assert make("environment", sys.executable, venv).returncode == 0
    assert subprocess.run([venv / "bin/python", "-c", "import pip"]).returncode == 0
