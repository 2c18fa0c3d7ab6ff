"""Self-contained HTML pages: on how well ensembles do, and on a data set's flaws."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from polyvote.app.reports.findings import Findings, distinguishing_parts, picture, short_path
from polyvote.evaluation.results import ReportData
from polyvote.images import Reading

if TYPE_CHECKING:
    from polyvote.training.audit.results import Audit
    from polyvote.training.comparison import Comparison
    from polyvote.training.datasets import Listing


def write_report(
    evidence: Sequence[ReportData], path: Path, comparison: Comparison | None = None
) -> None:
    sections = [Findings(each) for each in evidence]
    _write("report.html", path, sections=sections, comparison=comparison)


def write_audit_report(audit: Audit, listing: Listing, reading: Reading, path: Path) -> None:
    labels = {str(sample.path): sample.label for sample in listing.samples}
    parts = distinguishing_parts([*labels, *audit.masks, *(f.filename for f in audit.unreadable)])
    _write(
        "audit.html",
        path,
        audit=audit,
        labels=labels,
        picture=partial(picture, reading=reading),
        short=partial(short_path, parts=parts),
    )


def _write(template: str, path: Path, **values: object) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = "{:.1%}".format
    templates.globals |= {"written_at": datetime.now(UTC), "zip": zip}
    path.write_text(templates.get_template(template).render(values), "utf-8", errors="replace")
