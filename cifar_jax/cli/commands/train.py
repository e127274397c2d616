"""Train a recipe. It is the command that needs no name."""

import argparse
import copy

from cifar_jax.cli.arguments import positive
from cifar_jax.cli.console import print_scores
from cifar_jax.config import recipes, resolve
from cifar_jax.errors import UserError, suggest
from cifar_jax.files import local_path
from cifar_jax.models import list_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", required=True, metavar="RECIPE", help="a name or file, then :VARIANT if any")
    add(
        "--workdir",
        type=local_path,
        metavar="DIR",
        help="default: runs/RECIPE, marked with overrides",
    )
    add("--overwrite", action="store_true", help="delete the run that the folder holds")
    add = parser.add_argument_group("several hosts").add_argument
    add("--distributed", action="store_true", help="let JAX detect Slurm or a TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="or give the address of process 0,")
    add("--num-processes", type=positive, metavar="N", help="the number of processes")
    add("--process-id", type=int, metavar="I", help="and this one's, from 0")


def main(args: argparse.Namespace) -> None:
    recipe = recipes.get_config(args.config)
    config = copy.deepcopy(recipe)
    recipes.override(config, args.overrides)
    config = resolve(config)
    if ":" not in config.model.name and config.model.name not in list_models():
        name = config.model.name
        raise UserError(f"There is no model.name {name}. {suggest(name, list_models())}")
    recipes.anchor_paths(config)
    recipes.anchor_paths(recipe)
    workdir = args.workdir or recipes.default_workdir(config, recipe)

    from cifar_jax import parallel
    from cifar_jax.training import run as api

    if args.distributed or args.coordinator:
        parallel.connect(args.coordinator, args.num_processes, args.process_id)
    summary = api.train(config, workdir, overwrite=args.overwrite).summary
    if parallel.host_index() == 0:
        print_scores({"run": workdir, **summary})
