"""`occlude`: build training sets from what distracted a run."""

import argparse

from cifar_jax.cli.arguments import add_data, add_runs, open_runs, positive
from cifar_jax.cli.console import print_scores
from cifar_jax.cli.outputs import check_output
from cifar_jax.files import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    add_data(parser)
    add = parser.add_argument
    add("--images", choices=("mistakes", "all"), default="mistakes", help="of the training set")
    add("--limit", type=positive, metavar="N", help="use only so many images")
    add("--output", type=local_path, required=True, metavar="DIR")


def main(args: argparse.Namespace) -> None:
    from cifar_jax.analysis.masked_sets import FILES, write_sets

    for name in FILES:
        check_output(args.output / name, suffixes=(".npz",), runs=args.runs, data=args.data)
    options = {"data": args.data, "images": args.images, "limit": args.limit}
    print_scores(write_sets(open_runs(args), args.output, **options))
