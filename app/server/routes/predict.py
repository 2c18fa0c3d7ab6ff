"""`POST /predict`: reading a request's options and images, and seeing it through to a reply.

The v2 protocol reads its own bodies, and shares the rest.
"""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, create_model
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from polyvote.app.server import uploads
from polyvote.app.server.errors import ApiError
from polyvote.app.server.model_cache import RETRY_AFTER_FAILURE_S
from polyvote.app.server.service import Service
from polyvote.common.errors import ConflictError, InferenceError
from polyvote.common.machine import Stopwatch
from polyvote.common.options import PredictOptions, RequestOptions, ServerOptions
from polyvote.common.records import Record, validating
from polyvote.ensembling.fusion import RULES
from polyvote.inference.batcher import ImageFile
from polyvote.inference.replies import Failure, PredictReply
from polyvote.models.manifest import Manifest

ReadBody = Callable[[], Awaitable[tuple[Sequence[ImageFile], ServerOptions]]]
router = APIRouter(tags=["predictions"])


def parameters_model(
    options: type[PredictOptions], base: type[BaseModel], omit: Collection[str] = ()
) -> type[BaseModel]:
    """A pydantic model with a field for each option. One that has a parser is taken as text."""
    fields: dict[str, Any] = {
        field.name: (
            str | None if "parser" in field.metadata else field.type,
            Field(
                field.default,
                description=field.metadata["help"],
                json_schema_extra=field.metadata.get("schema"),
            ),
        )
        for field in dataclasses.fields(options)
        if field.name not in omit
    }
    return create_model(options.__name__, __base__=base, **fields)


def read_options[Options: PredictOptions](
    options: type[Options], parameters: BaseModel, max_pixels: int
) -> Options:
    """The options that a request set. It may lower the server's `max_pixels`, but not raise it."""
    given = {
        field.name: field.metadata.get("parser", lambda value: value)(
            getattr(parameters, field.name)
        )
        for field in dataclasses.fields(options)
        if field.name in parameters.model_fields_set
    }
    given["max_pixels"] = min(max_pixels, given.get("max_pixels", max_pixels))
    return options(**given)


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
_BASE64 = {"type": "string", "description": "A file in base64, or a data URL."}
_JSON = {
    "type": "object",
    "properties": {"images": {"type": "array", "items": _BASE64}},
    "required": ["images"],
}
_CONTENT = {
    "multipart/form-data": {"schema": _FORM},
    "application/octet-stream": {"schema": _FILE},
    "application/json": {"schema": _JSON},
}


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

    async def read_body() -> tuple[list[ImageFile], ServerOptions]:
        return await uploads.read_images(request, limits.max_files), options

    reply, _ = await run_request(request, options.ensemble, read_body, options.timeout_s)
    failures = [each for each in reply.predictions if isinstance(each, Failure)]
    if len(failures) == len(reply.predictions):
        raise error_for(failures)
    return Response(reply.model_dump_json(), media_type="application/json")


@functools.lru_cache(256)
def _read_query(text: bytes, max_pixels: int) -> RequestOptions:
    with validating("cannot use the query"):
        query = _Query.model_validate(dict(QueryParams(text)))
    return read_options(RequestOptions, query, max_pixels)


async def run_request(
    request: Request, ensemble: str | None, read_body: ReadBody, timeout_s: float | None = None
) -> tuple[PredictReply, Manifest]:
    """Admit the request, read its body and classify its images, all within its deadline."""
    stopwatch = Stopwatch()
    service: Service = request.app.state.service
    versions, limit_s = service.versions, service.limits.timeout_s
    timeout_s = min(limit_s, timeout_s or limit_s)
    try:
        async with (
            asyncio.timeout(timeout_s) as deadline,
            versions.using(await versions.pick(ensemble)) as version,
        ):
            version.admit()  # refusing is cheapest before the body has been read
            files, options = await read_body()
            with _cancel_on_disconnect(request, deadline):
                reply = await version.predict(files, options, track=options.track)
    except TimeoutError as error:
        raise ApiError(504, "deadline_exceeded", f"no result within {timeout_s:g} s") from error
    except ConflictError as error:
        # The request is sound; it is the version that cannot be loaded now.
        raise ApiError(503, error.code, str(error), RETRY_AFTER_FAILURE_S) from error
    reply.timing_ms.total = stopwatch.ms
    service.monitor.observe(reply)
    if options.track:
        service.shadow.offer(files, options, reply)
        if not options.intensity_range:  # without which nobody could read the file again
            service.review_queue.offer(files, reply)
    return reply, version.ensemble.manifest


def error_for(failures: Sequence[Failure]) -> ApiError:
    code = failures[0].error.code
    causes = "; ".join(f"{each.filename}: {each.error.message}" for each in failures[:5])
    return ApiError({"too_large": 413, InferenceError.code: 503}.get(code, 422), code, causes)


@contextmanager
def _cancel_on_disconnect(request: Request, deadline: asyncio.Timeout) -> Iterator[None]:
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
