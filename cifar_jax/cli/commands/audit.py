"""`audit`: find wrong labels, near-copies, outliers and unreadable files."""

import argparse
import csv
from pathlib import Path
from typing import TYPE_CHECKING

from cifar_jax.cli.arguments import positive
from cifar_jax.cli.console import print_scores
from cifar_jax.cli.outputs import check_output, text_output
from cifar_jax.config.settings import check
from cifar_jax.errors import UserError
from cifar_jax.files import local_path

if TYPE_CHECKING:
    from cifar_jax.analysis.audit import Audit

BACKBONE, IMAGE_SIZE = "timm/vit_small_patch14_dinov2.lvd142m", 126
HEADER = "path,label,finding,suggestion,score,split,twin_split,twin_label,note"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="labelled images, as for data.source")
    add("--output", type=local_path, default="audit", metavar="DIR", help="default: audit")
    add("--model", default=BACKBONE, help="a pretrained net's id or folder; default: %(default)s")
    add("--image-size", type=positive, default=IMAGE_SIZE, metavar="N", help="default: %(default)s")
    add("--image-column", default="", metavar="NAME", help="as data.image_column")
    add("--label-column", default="", metavar="NAME", help="as data.label_column")


def main(args: argparse.Namespace) -> None:
    page, table = args.output / "audit.html", args.output / "audit.csv"
    _refuse_output_in_source(args.output, args.source)
    for path in (page, table):
        check_output(path, suffixes=(path.suffix,), data=args.source)

    from cifar_jax.data import load_dataset
    from cifar_jax.progress import show_logs

    show_logs()
    columns = {"image_column": args.image_column, "label_column": args.label_column}
    try:
        check("data.image_size", args.image_size)
        dataset = load_dataset(args.source, args.image_size, **columns, unreadable="skip")
    except UserError as error:
        raise UserError(_with_flags(str(error))) from error

    from cifar_jax.analysis.audit import audit
    from cifar_jax.inference.backbone import Backbone
    from cifar_jax.reports.audit_page import audit_page
    from cifar_jax.reports.document import write_bytes

    result = audit(dataset, Backbone.pretrained(args.model, dataset.decoding).features)
    _write_table(table, result)
    write_bytes(page, audit_page(result, source=args.source, backbone=args.model))
    counts = {kind: len(found) for kind, found in result.findings.items()}
    print_scores({"pictures": len(result.images), **counts, "page": page, "table": table})


def _refuse_output_in_source(output: Path, source: str) -> None:
    """There, audit.csv would be taken for a table of labels."""
    folder = Path(source).expanduser()
    if source and folder.is_dir() and output.resolve().is_relative_to(folder.resolve()):
        raise UserError(
            f"--output={output} lies in {source}, which an audit leaves as it is. "
            f"Name a folder outside it, such as --output={folder.resolve().parent / 'audit'}."
        )


def _with_flags(message: str) -> str:
    """The loader's advice names settings, and this command has flags in their place."""
    for name in ("image_column", "label_column", "image_size"):
        message = message.replace(f"data.{name}", f"--{name.replace('_', '-')}")
    return message


def _write_table(path: Path, audit: "Audit") -> None:
    from cifar_jax.cli.prediction_files import inert_cell

    with text_output(path) as out:
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(HEADER.split(","))
        for kind, findings in audit.findings.items():
            for picture, score, suggestion, twin, note in findings:
                cells = [picture.path, picture.label, kind, suggestion, f"{score:.6f}"]
                cells += [picture.split, twin.split, twin.label, note]
                writer.writerow(map(inert_cell, cells))
