"""WRN-28-10 with strong augmentation, for the highest accuracy. It needs a GPU or TPU.

python launch.py --config=configs/wrn.py
"""

from ml_collections import ConfigDict

from cifar_jax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.get_config("resnet18")
    config.data.validation = 0.02
    config.augment.trivial = True
    config.augment.mixup = 0.2
    config.augment.cutmix = 1.0
    config.model.name = "wrn_28_10"
    config.optimizer.clip_norm = 5.0
    config.train.epochs = 300
    config.train.ema = 0.999
    config.predict.views = "mirror"
    return config
