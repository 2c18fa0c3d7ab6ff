"""`POST /predict`."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from app.parsing import parse_range
from app.server.errors import RefusalError
from app.server.residents import RETRY_AFTER_FAILURE_S
from app.server.service import Service, TheService
from app.server.uploads import read_uploads
from polyvote.ensemble import Question
from polyvote.errors import ConflictError, InferenceError
from polyvote.fusion import RULES
from polyvote.replies import Failure, PredictReply
from polyvote.stopwatch import Stopwatch

Result = TypeVar("Result")

router = APIRouter(tags=["predictions"])

# The body is read by hand, once the request has been admitted, so it is described by hand.
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": _FILE}},
    "required": ["files"],
}
_CONTENT = {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}}


class PredictQuery(BaseModel):
    # A mistyped `ensemble` would otherwise be answered by the default one.
    model_config = ConfigDict(extra="forbid")

    ensemble: str | None = Field(None, description="NAME, NAME@VERSION or NAME@ALIAS.")
    fusion: str | None = Field(None, description=f"One of {', '.join(RULES)}.")
    top_k: int | None = Field(None, ge=1, description="List only the likeliest classes.")
    mode: Literal["full"] = Field("full", description="Every member votes.")
    intensity_range: str | None = Field(
        None, description="LOW,HIGH: the sensor's values that 0 and 255 stand for in 8-bit copies."
    )
    timeout_s: float | None = Field(None, ge=0.5, description="A deadline before the server's.")


@router.post(
    "/predict",
    response_model=PredictReply,
    openapi_extra={"requestBody": {"required": True, "content": _CONTENT}},
)
async def predict(
    request: Request, service: TheService, query: Annotated[PredictQuery, Query()]
) -> Response:
    """Classify images. A bad image gets its own `error`, and harms no other."""
    stopwatch = Stopwatch()
    timeout_s = min(service.limits.timeout_s, query.timeout_s or service.limits.timeout_s)
    try:
        async with asyncio.timeout(timeout_s):
            reply = await _answer(request, service, query)
    except TimeoutError as error:
        raise RefusalError(504, "deadline_exceeded", f"no answer within {timeout_s:g} s") from error
    except ConflictError as error:
        # The request is sound; it is the version that cannot be loaded now.
        raise RefusalError(503, error.code, str(error), RETRY_AFTER_FAILURE_S) from error
    reply.timing_ms.total = stopwatch.ms
    service.monitor.observe(reply)
    _require_a_good_image(reply)
    return Response(reply.model_dump_json(), media_type="application/json")


async def _answer(request: Request, service: Service, query: PredictQuery) -> PredictReply:
    limits = service.limits
    stated_range = parse_range(query.intensity_range)
    question = Question(query.fusion, query.top_k, stated_range, limits.max_pixels)
    async with service.routing.using(await service.routing.pick(query.ensemble)) as version:
        version.ensemble.check(question)
        version.free_places()  # a refusal is cheapest before the body has been read
        uploads = await read_uploads(request, limits.max_files)
        return await _unless_caller_leaves(request, version.predict(uploads, question))


async def _unless_caller_leaves(request: Request, work: Awaitable[Result]) -> Result:
    working = asyncio.ensure_future(work)
    # With the body read, the only message still to come is a disconnect.
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise ClientDisconnect
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait((working,))


def _require_a_good_image(reply: PredictReply) -> None:
    failures = [answer for answer in reply.predictions if isinstance(answer, Failure)]
    if len(failures) == len(reply.predictions):
        code = failures[0].error.code
        causes = "; ".join(f"{each.filename}: {each.error.message}" for each in failures[:5])
        raise RefusalError(
            {"too_large": 413, InferenceError.code: 503}.get(code, 422), code, causes
        )
