"""The MiniPlaces nets of jonhoo/periscope. Published: 77.5% top-5, by an ensemble.

python launch.py --config=configs/periscope.py:smarter --config.data.source=miniplaces
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults
from cifar_jax.config.recipes import check_variant

VARIANTS = ("slim", "base", "deeper", "smarter", "choosy", "cslim", "gooey")


def get_config(variant: str = "slim") -> ConfigDict:
    config = defaults()
    config.data.source = "miniplaces"  # a folder that holds the development kit
    config.data.image_size = 128
    config.augment.crop = 117
    config.augment.random_crop = True
    config.augment.flip = "random"
    config.augment.per_batch = True
    config.preprocess.scale = "unit"
    config.model.name = f"periscope_{check_variant(variant, VARIANTS)}"
    config.optimizer.name = "nesterov"
    config.optimizer.learning_rate = 10**-1.5
    config.optimizer.rate_in_momentum = True
    config.optimizer.l2 = 2e-3  # the gradient of 1e-3 times the sum of squares
    config.optimizer.decayed = "kernels_and_scales"
    config.schedule.name = "exponential"
    config.schedule.floor = 10**-2.5
    config.train.epochs = 30
    config.train.batch_size = 256
    config.train.accumulate = 4  # in one piece, a batch takes over 5 GB on a CPU
    config.predict.views = "crops18"
    config.predict.combine = "median"
    return config
