import struct

import pytest
from google.protobuf import empty_pb2, unknown_fields
from PIL import Image
from tiny import tiny_config

import cifar_jax
from cifar_jax.reports import callbacks, events


def fields(message):
    parsed = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [(field.field_number, field.data) for field in parsed]


def logged(folder):
    """Every (tag, step, value) in a run's event files, as protobuf's own parser reads them."""
    found = []
    for path in (folder / "tensorboard").iterdir():
        rest = path.read_bytes()
        while rest:
            (length,) = struct.unpack("<Q", rest[:8])
            event, rest = dict(fields(rest[12 : 12 + length])), rest[16 + length :]
            for _, pair in fields(event.get(5, b"")):
                (_, tag), (_, bits) = fields(pair)
                found.append((tag.decode(), event[2], *struct.unpack("f", struct.pack("I", bits))))
    return found


def test_a_record_has_the_bytes_that_tensorboard_writes(monkeypatch):
    monkeypatch.setattr(events.time, "time", lambda: 1.5)
    written = (
        "1b000000000000001a0d9e1309000000000000f83f10ac022a0d0a0b0a046c6f7373150000803e9908deed"
    )
    assert events.scalars(300, {"loss": 0.25}).hex() == written


def test_a_resumed_run_logs_each_epoch_once(tmp_path):
    watched = {"log.tensorboard": True, "log.report": True}
    cifar_jax.train(tiny_config({**watched, "train.max_steps": 11}), tmp_path)
    assert "cut the last epoch short" in (tmp_path / "report.html").read_text("utf-8")
    history = cifar_jax.train(tiny_config(watched), tmp_path).history
    assert "cut the last epoch short" not in (tmp_path / "report.html").read_text("utf-8")
    assert len(history) == 3
    assert logged(tmp_path) == [
        (tag, epoch["epoch"], pytest.approx(epoch[key]))
        for epoch in history
        for key, tag in callbacks.TAGS.items()
    ]


def test_scores_that_a_run_lacks_are_not_logged(tiny_run, tmp_path):
    epoch = {key: None if "val_" in key else value for key, value in tiny_run.history[0].items()}
    callbacks.TensorBoard(tmp_path)(epoch)
    assert [tag for tag, _, _ in logged(tmp_path)] == [
        t for t in callbacks.TAGS.values() if "val" not in t
    ]


def test_earlier_epochs_replace_what_another_process_logged(tiny_run, tmp_path):
    first, second, third = tiny_run.history
    callbacks.TensorBoard(tmp_path, [first])({**second, "train_loss": 9.0})
    resumed = callbacks.TensorBoard(tmp_path, [first])
    resumed(second)
    resumed(third)
    losses = [(step, value) for tag, step, value in logged(tmp_path) if tag == "loss/train"]
    assert losses == [(e["epoch"], pytest.approx(e["train_loss"])) for e in tiny_run.history]


def test_curves_are_redrawn_only_now_and_then(tiny_run, tmp_path, monkeypatch):
    clock, history, png = [0], tiny_run.history, tmp_path / "figures" / "curves.png"
    monkeypatch.setattr(callbacks, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    curves = callbacks.LiveCurves(tmp_path, select="loss")
    curves(history[0])
    assert not png.exists()
    clock[0] = 11
    curves(history[1])
    drawn = png.read_bytes()
    clock[0] = 12
    curves(history[2])
    assert png.read_bytes() == drawn
    curves.close()
    assert png.read_bytes() != drawn
    with Image.open(png) as image:
        image.verify()


def test_the_last_epoch_is_left_to_the_report(tiny_run, tmp_path):
    *earlier, last = tiny_run.history
    curves = callbacks.LiveCurves(tmp_path, earlier, select="loss", last_step=last["step"])
    curves(last)
    curves.close()
    assert not list(tmp_path.iterdir())


def test_a_picture_that_cannot_be_saved_does_not_stop_training(tiny_run, tmp_path):
    (tmp_path / "figures").write_text("in the way")
    curves = callbacks.LiveCurves(tmp_path, select="loss")
    curves(tiny_run.history[0])
    curves.close()
    assert (tmp_path / "figures").read_text() == "in the way"
