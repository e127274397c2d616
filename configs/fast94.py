"""The least time to 94% on CIFAR-10.

python launch.py --config=configs/fast94.py
It builds on the public speedruns of Keller Jordan (airbench), Hiverge and Fulcrum.
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults
from cifar_jax.config.recipes import check_variant, use_muon

VARIANTS = ("cpu", "gpu")


def get_config(variant: str = "cpu") -> ConfigDict:
    check_variant(variant, VARIANTS)
    config = defaults()
    config.data.validation = 0.0
    config.augment.pad = 2
    config.augment.flip = "alternating"
    config.augment.brightness = 0.035
    config.augment.contrast = (0.87, 1.13)
    config.model.name = "sprint"
    config.loss.label_smoothing = 0.09
    config.schedule.name = "linear"
    config.schedule.floor = 0.05
    config.schedule.hold = 0.09
    config.predict.views = "shifts"
    config.predict.confident = 0.9
    if variant == "gpu":
        use_muon(config, batch_size=1536)
        config.train.epochs = 8.6
        config.train.resize = (0.75, 0.875, 1.0)
        config.train.ema = 0.9
    else:
        use_muon(config, batch_size=512)
        config.train.accumulate = 4  # 128 images at a time stay in the cache
        config.model.stem_bias = False
        config.train.epochs = 10
        config.train.resize = (0.625, 0.75, 0.875, 1.0)
        config.train.ema = 0.96
    return config
