"""Predictions as CSV, for `polyvote predict --csv` and the console's download."""

import csv
from collections.abc import Iterable, Sequence
from typing import TextIO

from polyvote.inference.replies import Failure, Prediction


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if risky else text


def write_csv(
    file: TextIO,
    results: Iterable[Prediction | Failure],
    labels: Sequence[str],
    *,
    ensemble: str,
    precision: str,
    header: bool = True,
) -> None:
    """A row for each result, as it comes. Each names the version and precision that gave it."""
    last = {"ensemble": ensemble, "precision": precision}
    columns = ["filename", "label", "confidence", "agreement", "error"]
    columns += [f"p({label})" for label in labels]
    columns += ["entropy", "needs_review", "prediction_set", *last, "unfamiliar", "review_reasons"]
    columns += ["votes"]  # programs read the columns by position, so new ones go at the end
    # Text is quoted, so that it stays one cell where a spreadsheet splits at semicolons.
    writer = csv.DictWriter(
        file, columns, extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    if header:
        writer.writeheader()
    for result in results:
        writer.writerow(
            {
                column: spreadsheet_text(value) if isinstance(value, str) else round(value, 6)
                for column, value in (_cells(result) | last).items()
            }
        )


def _cells(result: Prediction | Failure) -> dict[str, str | float]:
    if isinstance(result, Failure):
        return {"filename": result.filename, "error": str(result.error)}
    return {
        "filename": result.filename,
        "label": result.label,
        "confidence": result.confidence,
        "agreement": result.agreement,
        **{f"p({label})": share for label, share in result.probabilities.items()},
        "entropy": result.uncertainty.entropy,
        "needs_review": "yes" if result.needs_review else "no",
        "unfamiliar": {True: "yes", False: "no", None: ""}[result.unfamiliar],
        "review_reasons": " ".join(result.review_reasons),
        "prediction_set": " | ".join(result.prediction_set or ()),
        "votes": " | ".join(f"{v.member}: {v.label} ({v.confidence:.3f})" for v in result.votes),
    }
