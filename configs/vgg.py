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
    config.data.validation = 0.0
    config.augment.pad = 2
    config.augment.flip = "alternating"
    config.preprocess.zca = True
    config.preprocess.zca_epsilon = 0.1
    config.model.name = "vgg"
    config.model.dropout = 0.1
    config.loss.label_smoothing = 0.1
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 0.05
    config.optimizer.muon_momentum = 0.8
    config.optimizer.muon_excluded = ("Dense_*",)
    config.optimizer.muon_head_factor = 0.5
    config.optimizer.muon_bias_factor = 0.5
    config.optimizer.weight_decay = 0.05
    config.optimizer.clip_norm = 2.0
    config.schedule.name = "linear"
    config.schedule.warmup = 0.03
    config.train.epochs = 4
    config.train.batch_size = 256
    return config
