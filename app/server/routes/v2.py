"""The Open Inference Protocol v2, as Triton's and KServe's clients speak it."""

import asyncio
from importlib import metadata
from typing import Any

from fastapi import APIRouter, Request, Response

from polyvote.app.server.asking import ask, refusal_for
from polyvote.app.server.errors import RefusalError
from polyvote.app.server.parameters import read_options
from polyvote.app.server.routes import status
from polyvote.app.server.service import Service, TheService
from polyvote.app.server.tensors import (
    HEADER_LENGTH,
    InferRequest,
    describe_outputs,
    read_request,
    write_reply,
)
from polyvote.app.server.uploads import Upload
from polyvote.common.options import PredictOptions
from polyvote.common.records import Reference
from polyvote.inference.replies import Failure, Prediction

# The protocol has its own specification, and its own form of error.
router = APIRouter(prefix="/v2", include_in_schema=False)


@router.get("")
async def describe_server() -> dict[str, Any]:
    version = metadata.version("polyvote")
    return {"name": "polyvote", "version": version, "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def ready(service: TheService) -> dict[str, bool]:
    await status.ready(service)
    return {"ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
async def describe_model(request: Request, service: TheService) -> dict[str, Any]:
    stored = await asyncio.to_thread(service.registry.look_up, Reference.parse(_named(request)))
    manifest = stored.bundle.manifest
    entry = await asyncio.to_thread(service.registry.describe, manifest.name)
    return {
        "name": manifest.name,
        "versions": [str(each.version) for each in entry.versions],
        "platform": "polyvote",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": list(describe_outputs(manifest).values()),
        "parameters": {"labels": manifest.labels, "members": manifest.member_names},
    }


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready")
async def model_ready(request: Request, service: TheService) -> dict[str, Any]:
    """A version that is not loaded yet counts as ready, since its first request loads it."""
    reference = Reference.parse(_named(request))
    state = service.residents.state(
        (await asyncio.to_thread(service.registry.look_up, reference)).key
    )
    if state.error:
        raise RefusalError(503, state.error.code, state.error.message)
    return {"name": reference.name, "ready": True}


@router.post("/models/{name}/infer")
@router.post("/models/{name}/versions/{version}/infer")
async def infer(request: Request) -> Response:
    service: Service = request.app.state.service
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RefusalError(
            415, "unsupported", "send the body as it is: images are compressed already"
        )
    read: list[InferRequest] = []

    async def read_body() -> tuple[list[Upload], PredictOptions]:
        length, limits = request.headers.get(HEADER_LENGTH), service.limits
        asked, files = read_request(await request.body(), length, limits.max_files)
        read.append(asked)
        question = read_options(PredictOptions, asked.parameters, limits.max_pixels)
        return [Upload(f"image {index}", file) for index, file in enumerate(files)], question

    reply, manifest = await ask(request, _named(request), read_body)
    # A tensor has no place for one image's error.
    if failures := [each for each in reply.predictions if isinstance(each, Failure)]:
        raise refusal_for(failures)
    predictions = [each for each in reply.predictions if isinstance(each, Prediction)]
    return write_reply(read[0], manifest, predictions)


def _named(request: Request) -> str:
    return "@".join(request.path_params.values())
