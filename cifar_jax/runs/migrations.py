"""How a run folder of format 1 reads today. Files are upgraded as they are read, not on disk."""

from typing import Any

from ml_collections import ConfigDict

from cifar_jax.config.settings import MAX_EPOCHS
from cifar_jax.config.tree import fill_in, is_chosen
from cifar_jax.data import Decoding
from cifar_jax.metrics import Sums

FORMAT_VERSION = 2
# What the same command sets differently now than when it began a run of format 1.
_CHANGED_KEYS = (
    "data.fit",
    "optimizer.muon_bias_factor",
    "optimizer.muon_head_factor",
    "optimizer.rate_factors",
    "predict.calibrate",
    "predict.choose_views",
)


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """config.json, with the values under which today's code does what format 1's did."""
    if record["format_version"] == 1:
        record["decoding"] = Decoding.format_1(record["data"]["image_size"]).to_json()
        record["data"]["fit"] = "crop"
        record["predict"] |= {"calibrate": False, "choose_views": False}
        # These had no effect, and are refused now.
        record["train"]["epochs"] = min(record["train"]["epochs"], MAX_EPOCHS)
        if record["schedule"]["name"] == "step" and not record["schedule"]["milestones"]:
            record["schedule"]["name"] = "constant"
        if record["model"]["name"] == "sprint":
            record["model"].pop("momentum", None)
    return record


def keep_format_1_settings(config: ConfigDict, saved: ConfigDict) -> None:
    """Let the command that began a run resume it, though defaults and recipes have changed."""
    automatic = [] if config.train.accumulate else ["train.accumulate"]
    for key in (*_CHANGED_KEYS, *automatic):
        if not is_chosen(config, key):
            fill_in(config, key, saved[key])


def upgrade_progress(progress: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's progress.json. A resumed run holds checkpoints of both formats."""
    if "format_version" not in progress:
        progress |= {"format_version": 1, "epoch_sums": Sums(*progress["epoch_sums"])._asdict()}
    return progress
