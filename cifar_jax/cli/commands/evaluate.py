"""`evaluate`: score runs on labelled images."""

import argparse
import json

from cifar_jax.cli.arguments import add_data, add_inference, add_runs, open_runs
from cifar_jax.cli.console import print_scores
from cifar_jax.cli.outputs import check_output, output_file, text_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    add_inference(parser)
    add_data(parser)
    add = parser.add_argument
    add("--split", choices=("train", "val", "test"), help="default: test, if there is one")
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--output", type=output_file, metavar="FILE", help="list predicted and true classes, as CSV"
    )


def main(args: argparse.Namespace) -> None:
    from cifar_jax.cli.prediction_files import write_answers
    from cifar_jax.inference.evaluation import evaluate

    check_output(args.output, suffixes=(".csv", ".txt"), runs=args.runs, data=args.data)
    run = open_runs(args)
    result = evaluate(run, args.data, args.split)
    if args.output:
        with text_output(args.output) as out:
            write_answers(out, result.names, result.probabilities, result.labels, run.class_names)
    scores = {"split": result.split, **result.scores}
    if args.json:
        print(json.dumps(scores))
    else:
        print_scores(scores)
