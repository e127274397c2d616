"""The VGG of piotder/nn_project. Published: 87.37% on CIFAR-10.

python launch.py --config=configs/vgg.py
`quick` trains the same net to that accuracy in minutes.
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults
from cifar_jax.config.recipes import check_variant

VARIANTS = ("source", "quick")


def get_config(variant: str = "source") -> ConfigDict:
    if check_variant(variant, VARIANTS) == "quick":
        return quick()
    config = defaults()
    config.augment.views = "mirror"  # an epoch is every image and its mirror image
    config.preprocess.scale = "signed"
    config.model.name = "vgg"
    config.optimizer.name = "nesterov"
    config.optimizer.learning_rate = 0.02
    config.optimizer.rate_in_momentum = True
    config.optimizer.l2 = 2e-4  # the gradient of 1e-4 times the sum of squares
    config.schedule.name = "plateau"
    config.train.epochs = 100
    config.train.batch_size = 100
    config.train.patience = 10
    config.train.patience_growth = 1.5
    return config


def quick() -> ConfigDict:
    config = defaults()
    config.data.validation = 0.04
    config.augment.pad = 2
    config.augment.flip = "alternating"
    config.preprocess.zca = True
    config.preprocess.zca_epsilon = 0.1
    config.model.name = "vgg"
    config.model.dropout = 0.1
    config.loss.label_smoothing = 0.1
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 5e-4
    config.optimizer.square_decay = 0.99
    config.optimizer.weight_decay = 0.1
    config.schedule.name = "linear"
    config.schedule.warmup = 0.05
    config.train.epochs = 9
    config.train.batch_size = 128
    config.train.ema = 0.99
    return config
