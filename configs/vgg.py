"""The VGG of piotder/nn_project. Published: 87.37% on CIFAR-10.

python launch.py --config=configs/vgg.py
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults


def get_config() -> ConfigDict:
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
