"""`polyvote evaluate`."""

from typing import TYPE_CHECKING

from polyvote.app.cli.asking import QuestionFlags, load_ensemble
from polyvote.app.cli.flags import Data, Json, Report, Version, check_report
from polyvote.app.cli.output import (
    ProgressDisplay,
    print_json,
    print_metrics,
    say,
    warn_of_unrecorded,
)
from polyvote.app.settings import Home
from polyvote.common.options import EngineOptions

if TYPE_CHECKING:
    from polyvote.models.manifest import Manifest
    from polyvote.training.holdout import NothingLeftError


def evaluate(
    version: Version,
    data: Data,
    flags: QuestionFlags,
    options: EngineOptions,
    home: Home,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Measure a version on labelled images, leaving out all that it has used."""
    from polyvote.evaluation import results
    from polyvote.training import holdout
    from polyvote.training.datasets import list_samples

    check_report(report)
    listing = list_samples(data)
    ensemble, bundle = load_ensemble(version, flags.question(), options, home)
    used = holdout.find_provenance(home.registry(), bundle)
    for note in listing.notes:
        say(note)
    try:
        with ProgressDisplay() as progress:
            found = holdout.score_holdout(
                ensemble, listing.samples, used, flags.question(), progress
            )
    except holdout.NothingLeftError as nothing:
        return _report_nothing(nothing, bundle.manifest, as_json)
    scores = found.scores
    result = results.evaluate(ensemble, scores, found.left_out, flags.question())
    if result.left_out:
        say(holdout.describe_left_out(found.left_out))
    warn_of_unrecorded(result.unrecorded_members)
    if bundle.manifest.calibration and not used.fitted.hashes:
        say("This version does not record what it was calibrated on, so that cannot be left out.")
    for failure in result.failures:
        say(f"Left out {failure.filename}: {failure.error.message}")
    if as_json:
        print_json(result)
    else:
        print_metrics(f"{ensemble.manifest.reference}, fused by {result.fusion}", result)
        if sets := result.prediction_sets:
            print(
                f"Sets for {sets.asked:.1%} coverage held {sets.coverage:.1%} of the true labels, "
                f"with {sets.mean_size:.2f} labels on average."
            )
        if result.errors_caught is not None:
            print(f"The least certain tenth held {result.errors_caught:.0%} of the errors.")
        if result.mode == "adaptive":
            print(f"In adaptive mode, {result.mean_voters:.2f} members voted on an average image.")
    if report:
        from polyvote.app.reports import write_report

        paths = [sample.path for sample in found.samples]
        write_report(
            [results.gather_report_data(ensemble, scores, paths, flags.question())], report
        )
        say(f"Wrote {report}.")
    return None


def _report_nothing(nothing: "NothingLeftError", manifest: "Manifest", as_json: bool) -> None:
    """The training folder itself is no mistake, but it gives no figure."""
    say(f"There is nothing to measure: {nothing} Give new images for a new figure.")
    if as_json:
        counts = {
            "left_out": sum(nothing.left_out.values()),
            "left_out_by_reason": nothing.left_out,
        }
        empty: dict[str, object] = {"images": 0, "accuracy": None, "log_loss": None, "members": []}
        about = {"ensemble": manifest.name, "version": manifest.version}
        print_json(about | empty | counts | {"failures": nothing.failures})
    else:
        for part, metrics in manifest.metrics.items():
            print_metrics(f"When it was made, on its {part} split", metrics)
