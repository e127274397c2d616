"""Sound defaults for your own photos, one folder per class, from scratch.

python launch.py --config=configs/photos.py --config.data.source=photos
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults
from cifar_jax.config.recipes import use_muon


def get_config() -> ConfigDict:
    config = defaults()
    config.data.source = "photos"
    config.data.image_size = 64
    config.data.validation = 0.15
    config.augment.pad = 6
    config.augment.flip = "alternating"
    config.augment.saturation = (0.8, 1.25)
    config.augment.brightness = 0.08
    config.augment.contrast = (0.8, 1.25)
    config.model.name = "sprint"
    config.model.widths = (32, 64, 128, 256)
    config.loss.label_smoothing = 0.2
    use_muon(config, batch_size=64)
    config.schedule.name = "linear"
    config.train.epochs = 30
    config.train.ema = 0.98
    config.predict.views = "mirror"
    return config
