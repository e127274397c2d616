"""Network in Network, from nagadomi/kaggle-cifar10-torch7. Published: 92.40% on CIFAR-10.

python launch.py --config=configs/nin.py:submission
"""

from ml_collections import ConfigDict

from cifar_jax.config import recipes

VARIANTS = ("validation", "submission")


def get_config(variant: str = "validation") -> ConfigDict:
    config = recipes.get_config(f"very_deep:{variant}")
    config.model.name = "nin"
    return config
