"""The very deep net of nagadomi/kaggle-cifar10-torch7. Published: 93.32% on CIFAR-10.

python launch.py --config=configs/very_deep.py:submission
The submission variant trains on all images, as the published run did.
`quick` trains the same net to that accuracy in minutes.
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults, recipes
from cifar_jax.config.recipes import check_variant

VARIANTS = ("validation", "submission", "quick")


def get_config(variant: str = "validation") -> ConfigDict:
    if check_variant(variant, VARIANTS) == "quick":
        return quick()
    config = defaults()
    config.data.validation = 0.2 if variant == "validation" else 0.0
    config.augment.crop = 24
    config.augment.views = "crops36"  # an epoch is all 36 views of every image
    config.preprocess.contrast = True
    config.preprocess.scale = "feature"
    config.preprocess.zca = True
    config.model.name = "very_deep"
    config.loss.name = "squared_error"
    config.optimizer.name = "momentum"
    config.optimizer.learning_rate = 0.1  # Torch7's 1.0, which its momentum dampens tenfold
    config.schedule.name = "inverse_time"
    config.schedule.factor = 0.272  # 1 / (1 + 5e-6 x the steps of 19 full epochs)
    config.schedule.hold = 0.05
    config.schedule.floor = 0.01
    config.train.epochs = 20
    config.train.batch_size = 64
    config.predict.views = "crops36"
    return config


def quick() -> ConfigDict:
    config = recipes.get_config("vgg:quick")
    config.augment.crop = 24
    config.augment.views = "crops36"
    config.augment.random_crop = True
    config.augment.pad = 0
    config.augment.flip = "none"  # the views include mirror images
    config.augment.brightness = 0.035
    config.augment.contrast = (0.87, 1.13)
    config.model.name = "very_deep"
    config.model.dropout = 0.2
    config.optimizer.learning_rate = 0.04
    config.train.epochs = 1.5  # 54 passes
    config.train.batch_size = 512
    config.train.accumulate = 8  # 64 images at a time stay in the cache
    config.predict.views = "crops36"
    return config
