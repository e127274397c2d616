"""`export`: write a run's model for use without this package."""

import argparse

from cifar_jax.cli.arguments import add_runs, open_runs
from cifar_jax.cli.outputs import check_output, output_file
from cifar_jax.errors import UserError
from cifar_jax.inference.export import FORMATS, export, format_module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    add = parser.add_argument
    add("--format", choices=FORMATS, required=True)
    add("--quantize", choices=("int8",), help="with --format=onnx: a smaller and faster file")
    add("--data", metavar="SOURCE", help="with --quantize: the run's data, if it has moved")
    add("--output", type=output_file, required=True, metavar="FILE")


def main(args: argparse.Namespace) -> None:
    if args.quantize and args.format != "onnx":
        raise UserError("--quantize is for ONNX files. Leave it out, or use --format=onnx.")
    if args.data and not args.quantize:
        raise UserError("--data is for calibrating int8. Leave it out, or add --quantize=int8.")
    check_output(args.output, suffixes=(f".{args.format}",), runs=args.runs, data=args.data)
    format_module(args.format)  # A missing library is reported before the runs are loaded.
    options = {"quantize": args.quantize, "data": args.data} if args.quantize else {}
    if report := export(open_runs(args), args.output, format=args.format, **options):
        print(report)
    print(args.output)
