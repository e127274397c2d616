"""`report`: write a run's report, or compare several runs."""

import argparse

from cifar_jax.cli.arguments import add_data, add_runs, open_runs
from cifar_jax.cli.outputs import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser, checkpoint=False)
    add_data(parser)
    add = parser.add_argument
    add("--occlusion", action="store_true", help="show where the net looked in its mistakes")
    add(
        "--output",
        type=output_file,
        metavar="FILE",
        help="default: RUN/report.html, comparison.html",
    )


def main(args: argparse.Namespace) -> None:
    from cifar_jax.reports.comparison import write_comparison
    from cifar_jax.reports.page import write_report
    from cifar_jax.runs.folder import RunFolder

    if len(args.runs) > 1 and not (args.data or args.occlusion):  # no ensemble, so any classes
        print(write_comparison([RunFolder(run) for run in args.runs], args.output))
        return
    options = {"data": args.data, "occlusion": args.occlusion, "output": args.output}
    print(write_report(open_runs(args), full=True, **options))
