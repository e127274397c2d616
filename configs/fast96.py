"""The least time to 96% on CIFAR-10.

python launch.py --config=configs/fast96.py
"""

from ml_collections import ConfigDict

from cifar_jax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.get_config("fast94:gpu")
    config.augment.pad = 4
    config.augment.cutout = 12
    config.model.widths = (128, 384, 512)
    config.model.depth = 3
    config.loss.label_smoothing = 0.2
    config.train.batch_size = 1024  # with fast94's rates, scaled to it as they are there
    config.optimizer.learning_rate = 0.1841
    config.optimizer.rate_factors = (("head/kernel", 3012), ("*/bias", 319))
    config.optimizer.weight_decay = 0.0327
    config.train.epochs = 26
    config.train.ema = 0.98
    return config
