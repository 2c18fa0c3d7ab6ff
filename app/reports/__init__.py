"""One self-contained HTML page on how well ensembles do."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from polyvote.app.reports.findings import Findings
from polyvote.evaluation.results import ReportData

if TYPE_CHECKING:
    from polyvote.training.comparison import Comparison


def write_report(
    evidence: Sequence[ReportData], path: Path, comparison: "Comparison | None" = None
) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = "{:.1%}".format
    page = templates.get_template("report.html").render(
        sections=[Findings(each) for each in evidence], comparison=comparison
    )
    path.write_text(page, "utf-8", errors="replace")
