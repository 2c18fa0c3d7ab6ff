"""`polyvote predict`: classifies files with no server."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polyvote.app.api.evaluation import LoadOptions, open_version
from polyvote.app.cli.flags import Csv, Json, Version, one_format
from polyvote.app.progress import printable, say
from polyvote.common.errors import InvalidInputError, NotFoundError
from polyvote.common.options import JSON_ONLY, PredictOptions

if TYPE_CHECKING:
    from polyvote.inference.replies import Failure, Prediction


def predict(
    version: Version,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files and folders.")],
    options: PredictOptions,
    loading: LoadOptions,
    rank: Annotated[
        bool, typer.Option("--rank", help="First list the images whose labels would teach most.")
    ] = False,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Classify files and folders. Like the server, it fails only if no image could be read."""
    from polyvote.common.machine import Stopwatch
    from polyvote.inference.csv_export import write_csv
    from polyvote.inference.postprocessing import Postprocessor
    from polyvote.inference.replies import Failure, Predictions, Timing
    from polyvote.training.datasets import find_images

    one_format(as_json, as_csv)
    if not as_json:
        options = dataclasses.replace(options, **{n: getattr(PredictOptions, n) for n in JSON_ONLY})
    if rank and options.top_k == 1:
        raise InvalidInputError("--rank compares the two likeliest classes; give --top-k 2 or more")
    images = find_images(paths)
    ensemble, _ = open_version(version, loading, options)
    postprocessor = Postprocessor(ensemble.manifest, options)
    with ensemble:
        stopwatch, timing, failed, total, unfamiliar = Stopwatch(), Timing(), 0, 0, 0

        def results() -> Iterator[Prediction | Failure]:
            nonlocal failed, total, unfamiliar
            stream = ensemble.stream(images, options, timing)
            for result in Predictions(stream).ranked() if rank else stream:
                failed, total = failed + isinstance(result, Failure), total + 1
                unfamiliar += not isinstance(result, Failure) and bool(result.unfamiliar)
                yield result

        if as_json:
            # Written as they come, so that memory does not grow with the number of files.
            sys.stdout.write('{"predictions":[')
            for index, result in enumerate(results()):
                sys.stdout.write("," * bool(index) + result.model_dump_json())
            timing.total = stopwatch.ms
            rest = postprocessor.reply([], ensemble.runtime, timing)
            print("]," + rest.model_dump_json(exclude={"predictions"}).removeprefix("{"))
        elif as_csv:
            manifest, precision = ensemble.manifest, ensemble.runtime.precision
            write_csv(
                sys.stdout,
                results(),
                manifest.labels,
                ensemble=manifest.reference,
                precision=precision,
            )
        else:
            _print_lines(results())
    if unfamiliar:
        say(
            f"{unfamiliar:,} of {total:,} images are unlike the training images, so do not trust "
            "their answers. --csv and --json mark them as `unfamiliar`."
        )
    if failed:
        say(f"{failed:,} of {total:,} files could not be classified.")
    if failed == total:
        raise NotFoundError("no image was classified")


def _print_lines(results: Iterable[Prediction | Failure]) -> None:
    from polyvote.inference.replies import Failure

    for result in results:
        if isinstance(result, Failure):
            cells = result.filename, f"error: {result.error.code}", result.error.message
        else:
            cells = result.filename, result.label, f"{result.confidence:.3f}"
        print(*map(printable, cells), sep="\t")
