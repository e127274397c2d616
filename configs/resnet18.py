"""ResNet-18, the usual CIFAR baseline.

python launch.py --config=configs/resnet18.py
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.augment.pad = 4
    config.augment.flip = "random"
    config.model.name = "resnet18"
    config.optimizer.name = "nesterov"
    config.optimizer.learning_rate = 0.1
    config.optimizer.l2 = 5e-4
    config.schedule.name = "cosine"
    config.schedule.warmup = 0.025
    config.train.epochs = 200
    config.train.batch_size = 128
    return config
