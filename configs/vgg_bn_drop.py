"""VGG with BatchNorm and dropout, from aisosalo/CIFAR-10. Published: about 91.0%.

python launch.py --config=configs/vgg_bn_drop.py --config.data.fold=0
Without data.fold, all five folds train in turn.
`quick` trains the same net to that accuracy in minutes.
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults, recipes
from cifar_jax.config.recipes import check_variant

VARIANTS = ("cifar10", "cifar100", "vgg19", "yuv", "quick")


def get_config(variant: str = "cifar10") -> ConfigDict:
    if check_variant(variant, VARIANTS) == "quick":
        return quick()
    config = defaults()
    config.data.source = "cifar100" if variant == "cifar100" else "cifar10"
    config.data.folds = 5
    config.augment.pad = 1
    config.augment.flip = "random"
    config.preprocess.yuv = variant == "yuv"
    config.model.name = "vgg19_bn" if variant == "vgg19" else "vgg_bn_drop"
    config.optimizer.name = "nesterov"
    config.optimizer.learning_rate = 0.1
    config.optimizer.l2 = 5e-4
    config.optimizer.decayed = "all"
    config.schedule.name = "step"
    config.schedule.milestones = (160 / 300, 260 / 300)
    config.schedule.factor = 0.2
    config.train.epochs = 300
    config.train.batch_size = 128
    config.train.select = "loss"
    return config


def quick() -> ConfigDict:
    config = recipes.get_config("vgg:quick")
    config.model.name = "vgg_bn_drop"
    config.model.dropout = 0.0
    config.optimizer.muon_excluded = ("Conv_1?", "Dense_*")  # wide, but on maps of 2x2 or less
    config.optimizer.muon_renormalize = True
    config.optimizer.learning_rate = 0.08
    config.optimizer.muon_head_factor = 1.0
    config.optimizer.muon_bias_factor = 1.0
    config.train.epochs = 6
    config.train.batch_size = 512
    config.train.accumulate = 4  # 128 images at a time stay in the cache
    return config
