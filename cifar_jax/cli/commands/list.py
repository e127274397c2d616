"""`list`: show the recipes, models and devices."""

import argparse

from cifar_jax.config import recipes
from cifar_jax.models import list_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def main(args: argparse.Namespace) -> None:
    import runpy

    print("Recipes")
    for name, path in recipes.list_recipes().items():
        recipe = runpy.run_path(str(path))
        print(f"  {name:12} {recipe['__doc__'].splitlines()[0]}")
        if "VARIANTS" in recipe:
            print(f"  {'':12} variants: {', '.join(recipe['VARIANTS'])}")
    print("Models", *list_models(), sep="\n  ", flush=True)

    from cifar_jax import parallel, progress

    progress.show_logs()
    devices = parallel.Devices.select()
    print(f"Devices\n  {devices}; precision=auto means {devices.dtype('auto')}")
    parallel.warn_of_unused_gpu()
