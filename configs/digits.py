"""The offline demo: 8x8 handwritten digits, in seconds.

python launch.py --config=configs/digits.py
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.source = "digits"
    config.data.image_size = 8
    config.data.validation = 0.15
    config.augment.pad = 1
    config.augment.pad_mode = "zero"
    config.model.name = "small_cnn"
    config.model.batch_norm = True
    config.loss.label_smoothing = 0.1
    config.optimizer.name = "adam"
    config.optimizer.learning_rate = 2e-3
    config.schedule.name = "cosine"
    config.schedule.warmup = 0.1
    config.train.epochs = 30
    config.train.batch_size = 64
    config.train.select = "loss"  # 216 images are too few to choose by accuracy
    return config
