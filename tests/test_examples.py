import json
import runpy

from tiny import ROOT

from examples import own_loop


def test_an_own_loop_learns():
    assert own_loop.main() > 0.85


def test_an_own_model_trains_and_evaluates_from_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name = "examples.own_model:TwoLayer"
    flags = [f"--config.model.name={name}", "--config.train.epochs=5", "--config.devices=3"]
    assert cli("--config=digits", f"--workdir={tmp_path}", *flags)[0] == 0
    assert json.loads(cli("evaluate", tmp_path, f"--model={name}", "--json")[1])["accuracy"] > 0.85


def test_own_parts_learn_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = runpy.run_path(str(ROOT / "examples/own_parts.py"))["run"]
    assert run.summary["val_accuracy"] > 0.9
    assert "excite" in run.variables["params"]["block1_0"]
    assert run.config.optimizer.name.endswith(":lion")
