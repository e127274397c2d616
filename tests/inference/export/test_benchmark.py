import json

import pytest


def test_the_speed_table_has_every_side(tmp_path, capsys):
    pytest.importorskip("torch")
    from benchmarks import onnx_speed

    flags = ["--models=small_cnn", "--batch=2", "--seconds=0.001", "--rounds=1"]
    onnx_speed.main([*flags, f"--json={tmp_path / 'rows.json'}"])
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [(row["batch"], len(row["images_per_second"])) for row in rows] == [(1, 6), (2, 6)]
    assert capsys.readouterr().out.count("| Geometric mean |") == 2
