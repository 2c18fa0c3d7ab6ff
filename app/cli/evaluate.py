"""`polyvote evaluate`."""

from typing import TYPE_CHECKING, Annotated

from polyvote.app.api.evaluation import EvaluateOptions, report_failures, run_evaluation
from polyvote.app.cli.flags import Data, Json, Version
from polyvote.app.cli.output import print_json, print_metrics
from polyvote.app.progress import say
from polyvote.common.options import JSON_ONLY

if TYPE_CHECKING:
    from polyvote.training.holdout import NothingLeftError


def evaluate(
    version: Version,
    data: Data,
    options: Annotated[EvaluateOptions, JSON_ONLY],
    as_json: Json = False,
) -> None:
    """Measure a version on labelled images, leaving out all that it has used."""
    from polyvote.training.holdout import NothingLeftError

    try:
        result = run_evaluation(version, data, options)
    except NothingLeftError as nothing:
        _report_nothing(nothing, as_json)
    else:
        (print_json if as_json else print)(result)


def _report_nothing(nothing: NothingLeftError, as_json: bool) -> None:
    """The training folder itself is no mistake, but it gives no figure."""
    from polyvote.ensembling.metrics import TITLES

    say(f"There is nothing to measure: {nothing} Give new images for a new figure.")
    report_failures(nothing.failures)
    manifest, left_out = nothing.manifest, nothing.left_out
    if as_json:
        about = {"ensemble": manifest.name, "version": manifest.version}
        empty: dict[str, object] = {"images": 0, "accuracy": None, "log_loss": None, "members": []}
        empty |= {"balanced_accuracy": None, "classes": {}}
        counts = {"left_out": sum(left_out.values()), "left_out_by_reason": left_out}
        print_json(about | empty | counts | {"failures": nothing.failures})
    else:
        for part, metrics in manifest.metrics.items():
            print_metrics(f"{TITLES[part]}, when it was made", metrics)
