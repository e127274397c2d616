"""`predict`: label image files."""

import argparse
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cifar_jax.cli.arguments import add_inference, add_runs, open_runs, positive
from cifar_jax.cli.outputs import TABLE_SUFFIXES, check_output, output_file, text_output
from cifar_jax.errors import UserError
from cifar_jax.files import local_path

if TYPE_CHECKING:
    from cifar_jax.data import Unreadable
    from cifar_jax.inference.run import Run

logger = logging.getLogger(__name__)

FORMATS = ("csv", "probabilities", "kaggle", "miniplaces", "miniplaces-names")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser, onnx=True)
    add_inference(parser)
    add = parser.add_argument
    add("--images", type=local_path, required=True, metavar="PATH", help="a file or a folder")
    add("--skip-unreadable", action="store_true", help="list such files, and label the others")
    add("--format", choices=FORMATS, help="default: csv")
    add("--top", type=positive, metavar="K", help="classes to list; default 1, MiniPlaces 5")
    add("--like", type=local_path, metavar="FILE", help="follow this sample submission")
    add("--positive", metavar="CLASS", help="with --like: write this class's probability")
    add("--output", type=output_file, metavar="FILE", help="default: standard output")


def main(args: argparse.Namespace) -> None:
    from cifar_jax.cli import prediction_files
    from cifar_jax.data import list_images
    from cifar_jax.progress import show_logs

    show_logs()
    _refuse_idle_flags(args)
    layout = args.format or "csv"
    paths = list_images(args.images)
    suffixes = (".txt",) if layout.startswith("miniplaces") else TABLE_SUFFIXES
    inputs = [*paths, args.like] if args.like else paths
    check_output(args.output, suffixes=suffixes, runs=args.runs, inputs=inputs)
    if args.like:
        _write_submission(args, paths)
        return
    prediction_files.refuse_namesakes(paths, layout)
    run = open_runs(args)
    rows = _predict(run, paths, args.skip_unreadable)
    with text_output(args.output) as out:
        prediction_files.write_predictions(out, rows, run.class_names, layout=layout, top=args.top)


def _write_submission(args: argparse.Namespace, paths: Sequence[Path]) -> None:
    from cifar_jax.cli.prediction_files import write_csv
    from cifar_jax.cli.submission import Sample

    sample = Sample.read(args.like, paths)
    run = open_runs(args)
    fill = sample.filler(run.class_names, args.positive)
    rows = _predict(run, sample.images, args.skip_unreadable)
    with text_output(args.output) as out:
        write_csv(out, sample.lines(rows, fill))


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    if args.like and (args.format or args.top):
        flag = "--format" if args.format else "--top"
        raise UserError(f"--like takes its columns from the sample. Leave out {flag}.")
    if args.positive is not None and not args.like:
        raise UserError("--positive fills a sample submission's column. Give --like too.")
    if args.top and args.format in ("kaggle", "probabilities"):
        raise UserError(f"--format={args.format} has fixed columns. Leave out --top.")


def _predict(run: "Run", paths: Sequence[Path], skip: bool) -> Iterator[tuple[Path, Any]]:
    """Each readable image with its probabilities. A failure in the first chunk precedes output."""
    rows = _rows(run, paths, skip)
    return itertools.chain([next(rows)], rows)


def _rows(run: "Run", paths: Sequence[Path], skip: bool) -> Iterator[tuple[Path, Any]]:
    from cifar_jax.data.images import UnreadableImages
    from cifar_jax.inference.backend import metered

    skipped: list[Unreadable] = []
    remaining = enumerate(paths)
    try:
        for chunk in metered(run.predict_chunks(paths, skipped if skip else None), len(paths)):
            gaps = {file.position for file in skipped}  # all that lie before this chunk's end
            readable = (path for position, path in remaining if position not in gaps)
            yield from zip(itertools.islice(readable, len(chunk)), chunk, strict=True)
    except UnreadableImages as error:
        raise UserError(f"{error}\nTo label the others, give --skip-unreadable.") from error
    for file in skipped:
        logger.warning("Skipped: %s", file.message)
    if len(skipped) == len(paths):
        raise UserError("None of the images could be read. Check --images.")
