"""`POST /predict`."""

import functools
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams

from polyvote.app.server.asking import ask, refusal_for
from polyvote.app.server.parameters import parameters_model, read_options
from polyvote.app.server.uploads import Upload, read_uploads
from polyvote.common.options import PredictOptions, RequestOptions
from polyvote.common.records import Record, validating
from polyvote.ensembling.fusion import RULES
from polyvote.inference.replies import Failure, PredictReply

router = APIRouter(tags=["predictions"])


# An unknown parameter is refused: a mistyped `ensemble` would be answered by the default one.
_Query = parameters_model(RequestOptions, Record)

# Both are read by hand, and so described by hand: the body only once the request has been
# admitted, and the query because FastAPI's reading of it was a quarter of a small request's cost.
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": _FILE}},
    "required": ["files"],
}
_CONTENT = {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}}


def _describe_query() -> list[dict[str, Any]]:
    fields = _Query.model_json_schema()["properties"]
    fields["fusion"]["description"] += f" One of {', '.join(RULES)}."
    del fields["max_pixels"]["default"]  # it is the server's own limit
    return [
        {
            "name": name,
            "in": "query",
            "description": field.pop("description"),
            # A query cannot say null.
            "schema": field.pop("anyOf", [{}])[0]
            | {k: v for k, v in field.items() if v is not None},
        }
        for name, field in fields.items()
    ]


@router.post(
    "/predict",
    response_model=PredictReply,
    openapi_extra={
        "requestBody": {"required": True, "content": _CONTENT},
        "parameters": _describe_query(),
    },
)
async def predict(request: Request) -> Response:
    """Classify images. A bad image gets its own `error`, and harms no other."""
    limits = request.app.state.service.limits
    options = _read_query(request.scope["query_string"], limits.max_pixels)

    async def read_body() -> tuple[list[Upload], PredictOptions]:
        return await read_uploads(request, limits.max_files), options

    reply, _ = await ask(request, options.ensemble, read_body, options.timeout_s)
    failures = [answer for answer in reply.predictions if isinstance(answer, Failure)]
    if len(failures) == len(reply.predictions):
        raise refusal_for(failures)
    return Response(reply.model_dump_json(), media_type="application/json")


@functools.lru_cache(256)
def _read_query(text: bytes, max_pixels: int) -> RequestOptions:
    with validating("cannot use the query"):
        query = _Query.model_validate(dict(QueryParams(text)))
    return read_options(RequestOptions, query, max_pixels)
