"""`polyvote predict`: answers with no server."""

import csv
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polyvote.app.cli.asking import load_ensemble
from polyvote.app.cli.flags import Csv, Json, Version, one_format
from polyvote.app.cli.output import (
    printable,
    say,
    spreadsheet_text,
)
from polyvote.app.settings import Home
from polyvote.common.errors import NotFoundError
from polyvote.common.options import JSON_ONLY, EngineOptions, PredictOptions

if TYPE_CHECKING:
    from polyvote.inference.replies import Failure, Prediction


def predict(
    version: Version,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files and folders.")],
    options: PredictOptions,
    engine_options: EngineOptions,
    home: Home,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Classify files and folders. Like the server, it fails only if no image could be read."""
    from polyvote.common.machine import Stopwatch
    from polyvote.inference.replies import Failure, Timing
    from polyvote.training.datasets import find_images

    one_format(as_json, as_csv)
    if not as_json:
        options = dataclasses.replace(options, **{n: getattr(PredictOptions, n) for n in JSON_ONLY})
    images = find_images(paths)
    ensemble, _ = load_ensemble(version, options, engine_options, home)
    stopwatch, timing, tally = Stopwatch(), Timing(), {True: 0, False: 0}

    def answers() -> Iterator["Prediction | Failure"]:
        for answer in ensemble.stream(images, options, timing):
            tally[isinstance(answer, Failure)] += 1
            yield answer

    if as_json:
        # Written as they come, so that memory does not grow with the number of files.
        sys.stdout.write('{"predictions":[')
        for index, answer in enumerate(answers()):
            sys.stdout.write("," * bool(index) + answer.model_dump_json())
        timing.total = stopwatch.ms
        rest = ensemble.reply([], options, timing).model_dump_json(exclude={"predictions"})
        print("]," + rest.removeprefix("{"))
    elif as_csv:
        _print_csv(answers(), ensemble.manifest.labels)
    else:
        _print_lines(answers())
    if tally[True]:
        say(f"{tally[True]:,} of {sum(tally.values()):,} files could not be classified.")
    if not tally[False]:
        raise NotFoundError("no image was classified")


def _print_lines(answers: Iterable["Prediction | Failure"]) -> None:
    from polyvote.inference.replies import Failure

    for answer in answers:
        if isinstance(answer, Failure):
            cells = answer.filename, f"error: {answer.error.code}", answer.error.message
        else:
            cells = answer.filename, answer.label, f"{answer.confidence:.3f}"
        print(*map(printable, cells), sep="\t")


def _print_csv(answers: Iterable["Prediction | Failure"], labels: Sequence[str]) -> None:
    from polyvote.inference.replies import Failure

    columns = ["filename", "label", "confidence", "agreement", "error"]
    # Text is quoted, so that it stays one cell where a spreadsheet splits at semicolons.
    writer = csv.DictWriter(
        sys.stdout,
        [
            *columns,
            *(f"p({label})" for label in labels),
            "entropy",
            "needs_review",
            "prediction_set",
        ],
        quoting=csv.QUOTE_NONNUMERIC,
        lineterminator="\n",
    )
    writer.writeheader()
    for answer in answers:
        row: dict[str, str | float] = {"filename": spreadsheet_text(answer.filename)}
        if isinstance(answer, Failure):
            row["error"] = f"{answer.error.code}: {answer.error.message}"
        else:
            shares = {f"p({label})": share for label, share in answer.probabilities.items()}
            shares |= {"confidence": answer.confidence, "agreement": answer.agreement}
            shares["entropy"] = answer.uncertainty.entropy
            row["needs_review"] = "yes" if answer.needs_review else "no"
            row["prediction_set"] = spreadsheet_text(" | ".join(answer.prediction_set or ()))
            row["label"] = spreadsheet_text(answer.label)
            row |= {column: round(share, 6) for column, share in shares.items()}
        writer.writerow(row)
