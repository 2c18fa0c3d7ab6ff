"""The console's page, which gets all that it shows from the other routes, and its CSV download."""

import io
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse, Response
from pydantic import Field

from polyvote.common.records import Record
from polyvote.inference.csv_export import write_csv
from polyvote.inference.replies import Failure, Prediction

FOLDER = Path(__file__).parents[1] / "console"
ASSETS = "/console"
CSV_PATH, MAX_CSV_BODY_MB = f"{ASSETS}/predictions.csv", 4
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False)


class CsvRows(Record):
    """Results that `/predict` gave earlier: the server keeps none. A long file comes in parts."""

    ensemble: str = Field(max_length=200)
    precision: str = Field(max_length=20)
    labels: list[str] = Field(max_length=50_000)
    predictions: list[Prediction | Failure] = Field(max_length=100)
    header: bool


@router.get("/")
async def console() -> FileResponse:
    return FileResponse(FOLDER / "index.html", headers={"Content-Security-Policy": _POLICY})


@router.post(CSV_PATH)
def predictions_csv(rows: CsvRows) -> Response:
    file = io.StringIO()
    write_csv(
        file,
        rows.predictions,
        rows.labels,
        ensemble=rows.ensemble,
        precision=rows.precision,
        header=rows.header,
    )
    return Response(file.getvalue(), media_type="text/csv")
