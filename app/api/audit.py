"""`polyvote.audit`: the flaws of a data set, before any training."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from polyvote.app.api.evaluation import check_report
from polyvote.app.api.keywords import read_keywords, show_keywords
from polyvote.app.api.training import require_training
from polyvote.app.api.training_options import ReadingOptions
from polyvote.app.progress import ProgressDisplay, say
from polyvote.app.settings import Home
from polyvote.common.errors import InvalidInputError
from polyvote.common.options import Device, setting

if TYPE_CHECKING:
    from polyvote.training.audit.results import Audit


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Home, ReadingOptions):
    report: Path | None = setting(
        None, "Also write a page of pictures, as one HTML file.", metavar="FILE", envvar=None
    )
    output: Path | None = setting(
        None, "Also write a cleaned table for `train`.", metavar="CSV", short="-o", envvar=None
    )
    architecture: str = setting(
        "dinov2-small", "The frozen network that looks at the images.", envvar=None
    )
    weights: str = setting(
        "imagenet", "Or a repository on the Hugging Face hub, or a .safetensors file.", envvar=None
    )
    device: Device = setting("auto", "`auto` takes the GPU if it works.")


class _Audit[**Keywords](Protocol):
    def __call__(
        self, data: str | Path, *_: Keywords.args, **keywords: Keywords.kwargs
    ) -> Audit: ...


def _as_audit[**Keywords](model: Callable[Keywords, object]) -> Callable[[Any], _Audit[Keywords]]:
    return lambda function: cast(_Audit[Keywords], show_keywords(function, model))


@_as_audit(AuditOptions)
def audit(data: str | Path, **keywords: Any) -> "Audit":  # noqa: UP037
    """Find a data set's masks, near-duplicates, likely wrong labels, outliers and shortcuts.

    `data` is anything that `train` takes, and the keywords are the flags of `polyvote audit`.
    """
    return run_audit(Path(data), read_keywords(audit, AuditOptions, keywords))


def run_audit(data: Path, options: AuditOptions) -> Audit:
    check_report(options.report)
    if (table := options.output) and (table.exists() or not table.parent.is_dir()):
        raise InvalidInputError(f"{table} must be a new file, in a folder that exists")
    if table and data.suffix.lower() == ".zip":
        raise InvalidInputError(f"a table cannot name files inside {data}; unpack that first")
    reading = options.reading()
    require_training()
    from polyvote.registry import storage_errors
    from polyvote.training.audit.run import audit_data, write_clean_table
    from polyvote.training.datasets import list_samples

    listing, home = list_samples(data, options.listing()), options.folder()
    network: dict[str, object] = {"architecture": options.architecture, "weights": options.weights}
    with ProgressDisplay() as progress, storage_errors(home):
        audited = audit_data(listing, reading, network, options.device, home, progress)
    if options.report:
        from polyvote.app.reports import write_audit_report

        write_audit_report(audited.audit, listing, audited.reading, options.report)
        say(f"Wrote {options.report}.")
    if table:
        write_clean_table(audited, table)
        say(f"Wrote {table}, with {len(audited.kept):,} images.")
    return audited.audit
