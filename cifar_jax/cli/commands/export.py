"""`export`: write a run's model for use without this package."""

import argparse

from cifar_jax.cli.arguments import add_runs, open_runs
from cifar_jax.cli.outputs import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    add = parser.add_argument
    add("--format", choices=("stablehlo", "safetensors"), required=True)
    add("--output", type=output_file, required=True, metavar="FILE")


def main(args: argparse.Namespace) -> None:
    from cifar_jax.inference.export import export

    export(open_runs(args), args.output, format=args.format)
    print(args.output)
