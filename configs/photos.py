"""For your own photos: a pretrained backbone with a fitted head.

python launch.py --config=configs/photos.py --config.data.source=photos
`finetune` goes on to train all the weights. `scratch` downloads nothing, and is less accurate.
"""

from ml_collections import ConfigDict

from cifar_jax.config import defaults
from cifar_jax.config.recipes import check_variant

VARIANTS = ("frozen", "finetune", "scratch")


def get_config(variant: str = "frozen") -> ConfigDict:
    check_variant(variant, VARIANTS)
    config = defaults()
    config.data.source = "photos"
    config.data.validation = 0.15
    return from_scratch(config) if variant == "scratch" else from_pretrained(config, variant)


def from_pretrained(config: ConfigDict, variant: str) -> ConfigDict:
    config.model.name = "timm/vit_small_patch14_dinov2.lvd142m"
    config.data.image_size = 126  # nine of its patches
    config.train.fit_head = True
    # The rest is for the epochs after the head's fit, of which `frozen` has none unless asked.
    config.augment.resized_crop = 0.7
    config.augment.flip = "random"
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 5e-5
    config.optimizer.weight_decay = 0.05
    config.optimizer.clip_norm = 1.0
    config.schedule.name = "cosine"
    config.schedule.warmup = 0.1
    config.train.batch_size = 32
    config.train.freeze_statistics = True
    if variant == "frozen":
        config.train.epochs = 0
        config.optimizer.frozen = ("backbone",)
    else:
        config.train.epochs = 5
        config.optimizer.layer_decay = 0.85
        config.model.drop_path = 0.05
    return config


def from_scratch(config: ConfigDict) -> ConfigDict:
    config.data.image_size = 64
    config.augment.pad = 6
    config.augment.flip = "alternating"
    config.augment.saturation = (0.8, 1.25)
    config.augment.brightness = 0.08
    config.augment.contrast = (0.8, 1.25)
    config.model.name = "sprint"
    config.model.widths = (32, 64, 128, 256)
    config.loss.label_smoothing = 0.2
    config.train.batch_size = 64  # with fast94's optimizer, its rates scaled as they are there
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 0.046
    config.optimizer.rate_factors = (("head/kernel", 753), ("*/bias", 80))
    config.optimizer.momentum = 0.825
    config.optimizer.muon_momentum = 0.655
    config.optimizer.muon_renormalize = True
    config.optimizer.weight_decay = 0.0082
    config.optimizer.decayed = "all"
    config.schedule.name = "linear"
    config.train.epochs = 30
    config.train.ema = 0.98
    config.predict.views = "mirror"
    return config
