"""Network in Network, from nagadomi/kaggle-cifar10-torch7. Published: 92.40% on CIFAR-10.

python launch.py --config=configs/nin.py:submission
"""

from ml_collections import ConfigDict

from cifar_jax.config import recipes

VARIANTS = ("validation", "submission", "quick")


def get_config(variant: str = "validation") -> ConfigDict:
    config = recipes.get_config(f"very_deep:{variant}")
    config.model.name = "nin"
    if variant == "quick":
        config.train.accumulate = 16
        config.optimizer.muon_excluded = ()
        # The head sums 25 votes, which makes its steps count 625 times as much.
        config.optimizer.muon_head_factor = 0.003
        config.optimizer.muon_bias_factor = 0.1
    return config
