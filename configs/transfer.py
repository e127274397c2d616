"""CIFAR-10 from pretrained weights, which have learnt from outside data.

python launch.py --config=configs/transfer.py
It fits a head on DINOv2-B, then trains all the weights for an epoch, on 2,000 images.
"""

from ml_collections import ConfigDict

from cifar_jax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.get_config("photos:finetune")
    config.data.source = "cifar10"
    config.model.name = "timm/vit_base_patch14_dinov2.lvd142m"
    config.data.image_size = 196  # A larger side gains more than more training images do.
    config.data.limit = 2000
    config.data.validation = 0.1
    config.optimizer.learning_rate = 1e-5
    config.train.epochs = 1
    return config
