"""`evaluate`: score runs on labelled images."""

import argparse
import json

from cifar_jax.cli.arguments import add_data, add_inference, add_runs, open_runs
from cifar_jax.cli.console import print_scores
from cifar_jax.cli.outputs import TABLE_SUFFIXES, check_output, output_file, text_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser, onnx=True)
    add_inference(parser)
    add_data(parser)
    add = parser.add_argument
    add("--split", choices=("test", "val", "unseen", "train"), help="default: the first there is")
    add("--skip-unreadable", action="store_true", help="list such files, and score the others")
    add("--json", action="store_true", help="print one JSON object")
    add("--output", type=output_file, metavar="FILE", help="list each image's answer, as CSV")


def main(args: argparse.Namespace) -> None:
    from cifar_jax.cli.prediction_files import write_answers
    from cifar_jax.inference.evaluation import evaluate

    check_output(args.output, suffixes=TABLE_SUFFIXES, runs=args.runs, data=args.data)
    run = open_runs(args)
    result = evaluate(run, args.data, args.split, skip_unreadable=args.skip_unreadable)
    if args.output:
        with text_output(args.output) as out:
            write_answers(out, result, run.class_names)
    intervals = {f"{name}_interval": interval for name, interval in result.intervals.items()}
    scores = {"split": result.split, **result.scores, **intervals}
    if args.json:
        print(json.dumps(scores))
    else:
        print_scores(scores)
