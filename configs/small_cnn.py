"""The three-layer net of OzlemMelda/CNN-without-Keras. Published: 72.08% on CIFAR-10.

python launch.py --config=configs/small_cnn.py:rmsprop
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults, suit_rates
from cifar_jax.config.recipes import check_variant

VARIANTS = ("adagrad", "sgd", "rmsprop", "residual", "wide")


def get_config(variant: str = "adagrad") -> ConfigDict:
    check_variant(variant, VARIANTS)
    config = defaults()
    config.data.validation = 0.04
    config.augment.flip = "random"
    config.augment.probability = 1 / 9  # of each change below; a third of the images get one
    config.augment.flip_vertical = True
    config.augment.rotate = True
    config.augment.zoom = 0.8
    config.augment.hue = 0.08
    config.augment.saturation = (0.6, 1.6)
    config.augment.brightness = 0.05
    config.augment.contrast = (0.7, 1.3)
    config.model.name = "small_cnn_residual" if variant == "residual" else "small_cnn"
    config.model.batch_norm = True
    config.model.width = 2.0 if variant == "wide" else 1.0
    config.optimizer.name = variant if variant in ("sgd", "rmsprop") else "adagrad"
    suit_rates(config, adagrad=0.02, sgd=0.06, rmsprop=1e-3)
    if variant == "rmsprop":
        config.optimizer.square_decay = 0.99
        config.optimizer.momentum = 0.2
        config.optimizer.epsilon = 1e-10
    config.schedule.warmup = 0.01
    config.train.epochs = 100
    config.train.ema = 0.99  # at a constant rate, the average is steadier than the last step
    config.train.batch_size = 256
    config.train.select = "loss"
    config.train.patience = 20
    return config
