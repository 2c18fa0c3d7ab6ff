"""`polyvote.load` and `polyvote.evaluate`: using and measuring a registered version."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from polyvote.app.api.keywords import read_keywords, show_keywords
from polyvote.app.api.training_options import FileOptions
from polyvote.app.progress import ProgressDisplay, say
from polyvote.app.settings import Home
from polyvote.common.errors import DataError, InvalidInputError, StorageError
from polyvote.common.options import JSON_ONLY, EngineOptions, PredictOptions, setting

if TYPE_CHECKING:
    from polyvote.evaluation.results import Evaluation
    from polyvote.inference.ensemble import Ensemble
    from polyvote.inference.replies import Failure
    from polyvote.models.manifest import Bundle
    from polyvote.training.datasets import Listing
    from polyvote.training.holdout import Holdout

REPORT = "Also write a report, as one HTML page."


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Home, EngineOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(LoadOptions, PredictOptions, FileOptions):
    against: str | None = setting(
        None,
        "Compare with this version, on the images that neither has used.",
        metavar="NAME",
        envvar=None,
    )
    report: Path | None = setting(None, REPORT, metavar="FILE", envvar=None)


class _Load[**Keywords](Protocol):
    def __call__(self, name: str, *_: Keywords.args, **keywords: Keywords.kwargs) -> Ensemble: ...


class _Evaluate[**Keywords](Protocol):
    def __call__(
        self, name: str, data: str | Path, *_: Keywords.args, **keywords: Keywords.kwargs
    ) -> Evaluation: ...


def _as_load[**Keywords](model: Callable[Keywords, object]) -> Callable[[Any], _Load[Keywords]]:
    return lambda function: cast(_Load[Keywords], show_keywords(function, model))


def _as_evaluate[**Keywords](
    model: Callable[Keywords, object],
) -> Callable[[Any], _Evaluate[Keywords]]:
    return lambda function: cast(_Evaluate[Keywords], show_keywords(function, model, JSON_ONLY))


@_as_load(LoadOptions)
def load(name: str, **keywords: Any) -> "Ensemble":  # noqa: UP037
    """Load a version from the registry: `NAME` for the live one, `NAME@3` or `NAME@ALIAS`.

    The first load on a machine takes longer, since it finds the fastest engine.
    """
    options = read_keywords(load, LoadOptions, keywords)
    return open_version(name, options, PredictOptions(), notify=lambda _: None)[0]


@_as_evaluate(EvaluateOptions)
def evaluate(name: str, data: str | Path, **keywords: Any) -> "Evaluation":  # noqa: UP037
    """Measure a version on labelled images, leaving out all that it learned or was fitted from.

    `data` is anything that `train` takes, and the keywords are the flags of `polyvote evaluate`.
    Raises a `PolyvoteError` if no image is left.
    """
    return run_evaluation(name, Path(data), read_keywords(evaluate, EvaluateOptions, keywords))


def open_version(
    name: str, options: LoadOptions, predicting: PredictOptions, notify: Callable[[str], None] = say
) -> tuple[Ensemble, Bundle]:
    """`predicting` is checked first, since loading may take a while."""
    from polyvote.common.records import Reference
    from polyvote.inference.ensemble import Ensemble
    from polyvote.inference.postprocessing import Postprocessor

    registry = options.registry()
    bundle = registry.resolve(Reference.parse(name)).bundle
    if note := Postprocessor(bundle.manifest, predicting).calibration_status.note:
        notify(f"There are no prediction sets: {note}.")
    notify(f"Loading {bundle.manifest.reference}. The first time, this also compares the engines.")
    engine = EngineOptions(**{f.name: getattr(options, f.name) for f in fields(EngineOptions)})
    ensemble = Ensemble(bundle, engine, registry.home)
    notify(f"It runs with {ensemble.selection.plan}: {ensemble.selection.reason}")
    return ensemble, bundle


def run_evaluation(name: str, data: Path, options: EvaluateOptions) -> Evaluation:
    from polyvote.common.records import Reference
    from polyvote.evaluation import results
    from polyvote.training import holdout
    from polyvote.training.datasets import list_samples

    check_report(options.report)
    names = [name, options.against] if options.against else [name]
    # Both are looked up before the first one's work.
    stored = [options.registry().look_up(Reference.parse(each)) for each in names]
    listing = list_samples(data, options.listing(), stored[0].bundle.manifest.labels)
    for note in listing.notes:
        say(note)
    try:
        scored = [_score(each, listing, options) for each in names]
    except holdout.NothingLeftError as nothing:
        if not options.against:
            raise
        raise DataError(f"cannot compare {nothing.manifest.reference}: {nothing}") from nothing
    (ensemble, found), *others = scored
    if others:
        [(other, theirs)] = others
        found, theirs = holdout.in_common(found, theirs)
        scored = [(ensemble, found), (other, theirs)]
    result = results.evaluate(ensemble, found.scores, found.left_out, options)
    paths = [sample.path for sample in found.samples]
    if others:
        labelled = [(sample.path, sample.label) for sample in found.samples]
        pair = (ensemble.manifest, found.scores), (other.manifest, theirs.scores)
        against = results.compare(*pair, labelled, options)
        result = result.model_copy(update={"against": against})
        if not (options.fusion or options.mode):  # as they would be served
            try:
                options.registry().record_comparison(
                    ensemble.manifest, other.manifest, against.counts
                )
            except StorageError as error:
                say(f"The comparison was not kept for `promote`: {error}")
    if result.left_out:
        say(holdout.describe_left_out(found.left_out))
    report_failures(result.failures)
    if options.report:
        from polyvote.app.reports import write_report
        from polyvote.app.reports.findings import short_path

        source, left_out = short_path(data.resolve()), _describe_omissions(result)
        shown = [
            results.gather_report_data(
                e, own.scores, paths, options, data=source, left_out=left_out
            )
            for e, own in scored
        ]
        write_report(shown, options.report)
        say(f"Wrote {options.report}.")
    return result


def _describe_omissions(result: Evaluation) -> str:
    from polyvote.training.holdout import describe_left_out

    sentences = [describe_left_out(result.left_out_by_reason)] if result.left_out else []
    if result.failures:
        sentences.append(f"Left out {len(result.failures):,} file(s) that could not be read.")
    return " ".join(sentences) or "No image was left out."


def _score(name: str, listing: Listing, options: EvaluateOptions) -> tuple[Ensemble, Holdout]:
    """The ensemble comes back closed, so that two never take memory at once."""
    from polyvote.training import holdout

    ensemble, bundle = open_version(name, options, options)
    with ensemble, ProgressDisplay() as progress:
        used = holdout.find_provenance(options.registry(), bundle)
        found = holdout.score_holdout(ensemble, listing.samples, used, options, progress)
    warn_of_unrecorded(bundle.manifest.unrecorded_members)
    if bundle.manifest.fusion.weights and not bundle.manifest.fitted_from:
        say(
            "This version does not list the images that it was tuned and calibrated on. Those of "
            "`train` are left out, but any that `optimize` was given may make the figures too good."
        )
    known = used.learned.groups | used.fitted.groups
    if any(sample.group for sample in found.samples) and not known:
        say(
            "This copy of the version lacks its training groups' names. A group is left out only "
            "if these images include one that it used; any other makes the figures too good."
        )
    return ensemble, found


def check_report(path: Path | None) -> None:
    """Before the work, not after. A slip must not write over the user's data."""
    if path and not path.parent.is_dir():
        raise InvalidInputError(f"there is no folder {path.parent} to write the report to")
    if path and path.exists() and (path.is_dir() or path.suffix.lower() not in (".html", ".htm")):
        raise InvalidInputError(f"{path} exists already, and is no HTML file")


def warn_of_unrecorded(members: int) -> None:
    if members:
        say(
            f"{members} imported member(s) do not record what they learned from, so their training "
            "images cannot be left out. Any that are among these make the figures too good."
        )


def report_failures(failures: Iterable[Failure]) -> None:
    for failure in failures:
        say(f"Left out {failure.filename}: {failure.error.message}")
