"""`report`: write a run's report, compare several runs, or save their curves."""

import argparse
from pathlib import Path

from cifar_jax.cli.arguments import add_data, add_runs, open_runs
from cifar_jax.cli.outputs import check_output, output_file
from cifar_jax.errors import UserError

CURVE_SUFFIXES = (".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser, checkpoint=False)
    add_data(parser)
    add = parser.add_argument
    add("--occlusion", action="store_true", help="show where the net looked in its mistakes")
    add(
        "--output",
        type=output_file,
        metavar="FILE",
        help="the page (default: RUN/report.html, or comparison.html), "
        "or FILE.svg or FILE.pdf for the curves alone",
    )


def main(args: argparse.Namespace) -> None:
    from cifar_jax.runs.folder import RunFolder

    folders, several = [RunFolder(run) for run in args.runs], len(args.runs) > 1
    for folder in folders:
        folder.record()
    output = args.output or (
        Path("comparison.html") if several else folders[0].path / "report.html"
    )
    check_output(output, suffixes=(".html", *CURVE_SUFFIXES), runs=args.runs, data=args.data)
    only_curves = output.suffix.lower() in CURVE_SUFFIXES
    if not (several or only_curves):
        from cifar_jax.reports.page import write_report

        options = {"data": args.data, "occlusion": args.occlusion, "output": args.output}
        print(write_report(open_runs(args), full=True, **options))
        return
    if args.data or args.occlusion:
        flag = "--data" if args.data else "--occlusion"
        raise UserError(f"{flag} is for the page of a single run. Leave it out.")
    from cifar_jax.reports.comparison import write_comparison, write_curves

    print((write_curves if only_curves else write_comparison)(folders, output))
