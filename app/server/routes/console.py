"""The console's page, which gets all that it shows from the other routes, and two aids."""

import io
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, Response
from pydantic import Field
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from polyvote.app.server.service import ServiceDep
from polyvote.common.records import Record, Reference
from polyvote.inference.csv_export import write_csv
from polyvote.inference.replies import Failure, Prediction

FOLDER = Path(__file__).parents[1] / "console"
ASSETS = "/console"
CSV_PATH, MAX_CSV_BODY_MB = f"{ASSETS}/predictions.csv", 4
PICTURE_PATH = f"{ASSETS}/picture.png"
COMPUTING_PATHS = CSV_PATH, PICTURE_PATH
_REVALIDATE = {"Cache-Control": "no-cache"}
_POLICY = "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False)


class Assets(StaticFiles):
    """Checked each time, or after an upgrade a browser would mix old modules with new ones."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_REVALIDATE)
        return response


class CsvRows(Record):
    """Results that `/predict` gave earlier: the server keeps none. A long file comes in parts."""

    ensemble: str = Field(max_length=200)
    precision: str = Field(max_length=20)
    labels: list[str] = Field(max_length=50_000)
    predictions: list[Prediction | Failure] = Field(max_length=100)
    header: bool


@router.get("/")
async def console() -> FileResponse:
    return FileResponse(
        FOLDER / "index.html", headers={"Content-Security-Policy": _POLICY} | _REVALIDATE
    )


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


@router.post(PICTURE_PATH)
async def picture(ensemble: str, request: Request, service: ServiceDep) -> Response:
    """The image in the body, large and as the version reads it: browsers know few formats."""
    async with service.versions.using(Reference.parse(ensemble)) as version:
        version.admit()
        return Response(await version.enlarge(await request.body()), media_type="image/png")
