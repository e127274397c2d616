"""`predict`: label image files."""

import argparse

from cifar_jax.cli.arguments import add_inference, add_runs, open_runs, positive
from cifar_jax.cli.outputs import output_file, text_output
from cifar_jax.files import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    add_inference(parser)
    add = parser.add_argument
    add("--images", type=local_path, required=True, metavar="PATH", help="a file or a folder")
    add("--format", choices=("csv", "kaggle", "miniplaces", "miniplaces-names"), default="csv")
    add("--top", type=positive, metavar="K", help="classes to list; default 1, MiniPlaces 5")
    add("--output", type=output_file, metavar="FILE", help="default: standard output")


def main(args: argparse.Namespace) -> None:
    from cifar_jax.cli.prediction_files import write_predictions
    from cifar_jax.data import list_images
    from cifar_jax.inference.evaluation import metered

    paths = list_images(args.images)
    run = open_runs(args)
    chunks = metered(run.predict_files(paths), len(paths))
    with text_output(args.output) as out:
        write_predictions(out, paths, chunks, run.class_names, layout=args.format, top=args.top)
