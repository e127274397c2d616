"""Train a recipe. It is the command that needs no name."""

import argparse
import copy
import shlex
import signal
import sys

from cifar_jax import models
from cifar_jax.cli.arguments import positive
from cifar_jax.cli.console import print_scores
from cifar_jax.config import overrides, recipes, resolve
from cifar_jax.errors import Interrupted, UserError
from cifar_jax.files import local_path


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
    overrides.override(config, args.overrides)
    config = resolve(config)
    models.check_name(config.model.name)
    overrides.anchor_paths(config)
    overrides.anchor_paths(recipe)
    workdir = args.workdir or overrides.default_workdir(config, recipe)
    _check_hosts(args)

    from cifar_jax import parallel
    from cifar_jax.training.run import train

    if args.distributed or args.coordinator:
        # A host that is waiting for the others runs no Python, and so no handler of ours.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        parallel.connect(args.coordinator, args.num_processes, args.process_id)
    try:
        summary = train(config, workdir, overwrite=args.overwrite).summary
    except Interrupted as stop:
        if not args.overwrite:
            raise
        words = [*sys.orig_argv[: -len(sys.argv)], sys.argv[0], *args.words]
        command = shlex.join(word for word in words if word != "--overwrite")
        advice = f"To resume, leave out --overwrite:\n{command}"
        raise Interrupted(stop.signal_number, advice) from None
    if parallel.host_index() == 0:
        print_scores({"run": workdir, **summary})


def _check_hosts(args: argparse.Namespace) -> None:
    given = [value is not None for value in (args.coordinator, args.num_processes, args.process_id)]
    if any(given) and not all(given):
        raise UserError(
            "--coordinator, --num-processes and --process-id go together. Give all three, or "
            "--distributed alone to let JAX detect them."
        )
    if all(given) and not 0 <= args.process_id < args.num_processes:
        raise UserError(f"--process-id must be from 0 to {args.num_processes - 1}.")
