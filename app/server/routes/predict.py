"""`POST /predict`."""

import asyncio
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from app.parsing import parse_range
from app.server.errors import RefusalError
from app.server.residents import RETRY_AFTER_FAILURE_S
from app.server.service import Service
from app.server.uploads import read_uploads
from polyvote.ensemble import Question
from polyvote.errors import ConflictError, InferenceError
from polyvote.fusion import RULES
from polyvote.options import Mode
from polyvote.record import Record, validating
from polyvote.replies import Failure, PredictReply
from polyvote.stopwatch import Stopwatch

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
    {"name": name, "in": "query", "description": field["description"], "schema": field["anyOf"][0]}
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
    stopwatch, query = Stopwatch(), _read_query(request.scope["query_string"])
    service: Service = request.app.state.service
    timeout_s = min(service.limits.timeout_s, query.timeout_s or service.limits.timeout_s)
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            reply = await _answer(request, service, query, deadline)
    except TimeoutError as error:
        raise RefusalError(504, "deadline_exceeded", f"no answer within {timeout_s:g} s") from error
    except ConflictError as error:
        # The request is sound; it is the version that cannot be loaded now.
        raise RefusalError(503, error.code, str(error), RETRY_AFTER_FAILURE_S) from error
    reply.timing_ms.total = stopwatch.ms
    service.monitor.observe(reply)
    _require_a_good_image(reply)
    return Response(reply.model_dump_json(), media_type="application/json")


@functools.lru_cache(256)
def _read_query(text: bytes) -> PredictQuery:
    with validating("cannot use the query"):
        return PredictQuery.model_validate(dict(QueryParams(text)))


async def _answer(
    request: Request, service: Service, query: PredictQuery, deadline: asyncio.Timeout
) -> PredictReply:
    limits = service.limits
    stated_range = parse_range(query.intensity_range)
    question = Question(query.fusion, query.top_k, stated_range, limits.max_pixels, query.mode)
    async with service.routing.using(await service.routing.pick(query.ensemble)) as version:
        version.ensemble.check(question)
        version.free_places()  # a refusal is cheapest before the body has been read
        uploads = await read_uploads(request, limits.max_files)
        with _unless_caller_leaves(request, deadline):
            return await version.predict(uploads, question)


@contextmanager
def _unless_caller_leaves(request: Request, deadline: asyncio.Timeout) -> Iterator[None]:
    async def watch() -> None:
        await request.receive()  # with the body read, only a disconnect is still to come
        if not deadline.expired():
            deadline.reschedule(0)

    watching = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


def _require_a_good_image(reply: PredictReply) -> None:
    failures = [answer for answer in reply.predictions if isinstance(answer, Failure)]
    if len(failures) == len(reply.predictions):
        code = failures[0].error.code
        causes = "; ".join(f"{each.filename}: {each.error.message}" for each in failures[:5])
        raise RefusalError(
            {"too_large": 413, InferenceError.code: 503}.get(code, 422), code, causes
        )
