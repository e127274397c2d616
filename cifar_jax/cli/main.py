"""The command line. Slow imports wait until the arguments and the config have been checked."""

import argparse
import contextlib
import copy
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from cifar_jax.cli.arguments import parse
from cifar_jax.config import recipes, resolve
from cifar_jax.errors import Interrupted, UserError, suggest
from cifar_jax.files import atomic
from cifar_jax.models import list_models

if TYPE_CHECKING:
    from cifar_jax.inference.run import Run


def main(argv: Sequence[str] | None = None) -> None:
    sys.path.append(str(Path.cwd()))  # for `model.name=module:Class` beside the user
    sys.unraisablehook = _unless_after_failed_save
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        COMMANDS[args.command](args)
        sys.stdout.flush()
    except UserError as error:
        _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        _fail(str(stop), 128 + stop.signal_number)
    except KeyboardInterrupt:
        _fail("Stopped.", 130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"Error: {error}. Check the path, its permissions and the free space.", 1)


def _unless_after_failed_save(unraisable: Any) -> None:
    """When one of Orbax's writes fails, each of the others reports that nobody is waiting."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def _train(args: argparse.Namespace) -> None:
    recipe = recipes.get_config(args.config)
    config = copy.deepcopy(recipe)
    recipes.override(config, args.overrides)
    config = resolve(config)
    if ":" not in config.model.name and config.model.name not in list_models():
        name = config.model.name
        raise UserError(f"There is no model.name {name}. {suggest(name, list_models())}")
    recipes.anchor_paths(config)
    recipes.anchor_paths(recipe)
    workdir = args.workdir or recipes.default_workdir(config, recipe)

    from cifar_jax import parallel
    from cifar_jax.training import run as api

    if args.distributed or args.coordinator:
        parallel.connect(args.coordinator, args.num_processes, args.process_id)
    summary = api.train(config, workdir, overwrite=args.overwrite).summary
    if parallel.host_index() == 0:
        _print_scores({"run": workdir, **summary})


def _evaluate(args: argparse.Namespace) -> None:
    from cifar_jax.cli.prediction_files import write_answers
    from cifar_jax.inference.evaluation import evaluate

    run = _load(args)
    result = evaluate(run, args.data, args.split)
    if args.output:
        with _output(args.output) as out:
            write_answers(out, result.names, result.probabilities, result.labels, run.class_names)
    scores = {"split": result.split, **result.scores}
    if args.json:
        print(json.dumps(scores))
    else:
        _print_scores(scores)


def _predict(args: argparse.Namespace) -> None:
    from cifar_jax.cli.prediction_files import write_predictions
    from cifar_jax.data import list_images
    from cifar_jax.inference.evaluation import metered

    paths = list_images(args.images)
    run = _load(args)
    chunks = metered(run.predict_files(paths), len(paths))
    with _output(args.output) as out:
        write_predictions(out, paths, chunks, run.class_names, layout=args.format, top=args.top)


def _report(args: argparse.Namespace) -> None:
    from cifar_jax.reports.comparison import write_comparison
    from cifar_jax.reports.page import write_report
    from cifar_jax.runs.folder import RunFolder

    if len(args.runs) > 1 and not (args.data or args.occlusion):  # no ensemble, so any classes
        print(write_comparison([RunFolder(run) for run in args.runs], args.output))
        return
    options = {"data": args.data, "occlusion": args.occlusion, "output": args.output}
    print(write_report(_load(args), full=True, **options))


def _export(args: argparse.Namespace) -> None:
    from cifar_jax.inference.export import export

    export(_load(args), args.output, format=args.format)
    print(args.output)


def _occlude(args: argparse.Namespace) -> None:
    from cifar_jax.analysis.occlusion import write_sets

    options = {"data": args.data, "images": args.images, "limit": args.limit}
    _print_scores(write_sets(_load(args), args.output, **options))


def _list(args: argparse.Namespace) -> None:
    import runpy

    print("Recipes")
    for name, path in recipes.list_recipes().items():
        recipe = runpy.run_path(str(path))
        print(f"  {name:12} {recipe['__doc__'].splitlines()[0]}")
        if "VARIANTS" in recipe:
            print(f"  {'':12} variants: {', '.join(recipe['VARIANTS'])}")
    print("Models", *list_models(), sep="\n  ", flush=True)

    from cifar_jax import parallel, progress

    progress.show_logs()
    devices = parallel.Devices.select()
    print(f"Devices\n  {devices}; precision=auto means {devices.dtype('auto')}")
    parallel.warn_of_unused_gpu()


def _load(args: argparse.Namespace) -> "Run":
    from cifar_jax import progress
    from cifar_jax.inference.run import load

    progress.show_logs()
    options = ("checkpoint", "views", "combine", "precision", "model")
    return load(args.runs, **{name: getattr(args, name) for name in options if name in args})


@contextlib.contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    # surrogateescape: a file name that is not UTF-8 is written as the bytes that it has
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as out,
    ):
        yield out


def _print_scores(scores: dict[str, Any]) -> None:
    for name, value in scores.items():
        if value is None or isinstance(value, dict) or name.endswith(("_std", "_sem")):
            continue
        form = ".2%" if "accuracy" in name or "recall" in name else ".4g"
        text = format(value, form) if isinstance(value, float) else str(value)
        if f"{name}_std" in scores:
            error, deviation = (format(scores[f"{name}_{kind}"], form) for kind in ("sem", "std"))
            text += f" (mean; standard error {error}, standard deviation {deviation})"
        print(f"{name:21} {text}")


COMMANDS = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "report": _report,
    "export": _export,
    "occlude": _occlude,
    "list": _list,
}
