"""`POST /predict`."""

import functools

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.datastructures import QueryParams

from polyvote.app.parsing import parse_range
from polyvote.app.server.asking import ask, refusal_for
from polyvote.app.server.uploads import Upload, read_uploads
from polyvote.common.options import DEFAULT_COVERAGE, Mode
from polyvote.common.records import Record, validating
from polyvote.ensembling.fusion import RULES
from polyvote.inference.options import PredictOptions
from polyvote.inference.replies import Failure, PredictReply

router = APIRouter(tags=["predictions"])


class PredictQuery(Record):
    """An unknown field is refused: a mistyped `ensemble` would be answered by the default one."""

    ensemble: str | None = Field(None, description="NAME, NAME@VERSION or NAME@ALIAS.")
    fusion: str | None = Field(None, description=f"One of {', '.join(RULES)}.")
    top_k: int | None = Field(None, ge=1, description="List only the likeliest classes.")
    mode: Mode | None = Field(None, description="`adaptive` stops once the label is settled.")
    intensity_range: str | None = Field(
        None, description="LOW,HIGH: the sensor's values that 0 and 255 stand for in 8-bit copies."
    )
    coverage: float = Field(DEFAULT_COVERAGE, gt=0, lt=1, description="Of `prediction_set`.")
    calibrate: bool = Field(True, description="False gives the fusion rule's own probabilities.")
    explain: bool = Field(False, description="Add a class activation map.")
    preview: bool = Field(False, description="Add each picture as the members saw it.")
    timeout_s: float | None = Field(None, ge=0.5, description="A deadline before the server's.")


# Both are read by hand, and so described by hand: the body only once the request has been
# admitted, and the query because FastAPI's reading of it was a quarter of a small request's cost.
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": _FILE}},
    "required": ["files"],
}
_CONTENT = {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}}
_PARAMETERS = [
    {
        "name": name,
        "in": "query",
        "description": field["description"],
        "schema": field.get("anyOf", [field])[0],
    }
    for name, field in PredictQuery.model_json_schema()["properties"].items()
]


@router.post(
    "/predict",
    response_model=PredictReply,
    openapi_extra={
        "requestBody": {"required": True, "content": _CONTENT},
        "parameters": _PARAMETERS,
    },
)
async def predict(request: Request) -> Response:
    """Classify images. A bad image gets its own `error`, and harms no other."""
    limits = request.app.state.service.limits
    query, question = _read_query(request.scope["query_string"], limits.max_pixels)

    async def read_body() -> tuple[list[Upload], PredictOptions]:
        return await read_uploads(request, limits.max_files), question

    reply, _ = await ask(request, query.ensemble, read_body, query.timeout_s)
    failures = [answer for answer in reply.predictions if isinstance(answer, Failure)]
    if len(failures) == len(reply.predictions):
        raise refusal_for(failures)
    return Response(reply.model_dump_json(), media_type="application/json")


@functools.lru_cache(256)
def _read_query(text: bytes, max_pixels: int) -> tuple[PredictQuery, PredictOptions]:
    with validating("cannot use the query"):
        query = PredictQuery.model_validate(dict(QueryParams(text)))
    chosen = query.model_dump(exclude={"ensemble", "timeout_s", "intensity_range"})
    stated_range = parse_range(query.intensity_range)
    return query, PredictOptions(intensity_range=stated_range, max_pixels=max_pixels, **chosen)
