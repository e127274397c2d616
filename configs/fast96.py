"""The least time to 96% on CIFAR-10.

python launch.py --config=configs/fast96.py
"""

from ml_collections import ConfigDict

from cifar_jax.config import recipes
from cifar_jax.config.recipes import use_muon


def get_config() -> ConfigDict:
    config = recipes.get_config("fast94:gpu")
    config.augment.pad = 4
    config.augment.cutout = 12
    config.model.widths = (128, 384, 512)
    config.model.depth = 3
    config.loss.label_smoothing = 0.2
    use_muon(config, batch_size=1024)
    config.train.epochs = 26
    config.train.ema = 0.98
    return config
