"""The Open Inference Protocol v2, as Triton's and KServe's clients speak it.

A body is JSON, followed by any binary tensors.
"""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, model_validator

from polyvote.app.server.encoded_images import from_base64
from polyvote.app.server.errors import ApiError, too_large
from polyvote.app.server.routes import status
from polyvote.app.server.routes.predict import (
    error_for,
    parameters_model,
    read_options,
    run_request,
)
from polyvote.app.server.service import Service, ServiceDep
from polyvote.common.errors import InvalidInputError
from polyvote.common.options import JSON_ONLY, ServerOptions
from polyvote.common.records import Reference, validating
from polyvote.inference.batcher import ImageFile
from polyvote.inference.replies import Failure, Prediction
from polyvote.models.manifest import Manifest

HEADER_LENGTH = "Inference-Header-Content-Length"


class V2Error(BaseModel):
    """The protocol has its own form of error."""

    error: str


router = APIRouter(
    prefix="/v2",
    tags=["KServe's v2 protocol"],
    responses={code: {"model": V2Error} for code in ("4XX", "5XX")},
)


class _TensorParameters(BaseModel):
    """The protocol allows unknown ones. Those of its extensions change what a tensor means."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_extensions(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name.startswith("shared_memory_") or (name == "classification" and given[name]):
                raise ValueError(f"this server does not support `{name[:40]}`")
        return given


class _InputParameters(_TensorParameters):
    binary_data_size: int | None = None


class _Input(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: tuple[int]
    data: list[str] = Field(default_factory=list, fail_fast=True)
    parameters: _InputParameters = _InputParameters()


class _OutputParameters(_TensorParameters):
    binary_data: bool | None = None


class _Output(BaseModel):
    name: Literal["probabilities", "label", "votes", "needs_review"]
    parameters: _OutputParameters = _OutputParameters()


class _Parameters(BaseModel):
    """Others, such as a priority, are hints that a server may pass over."""

    binary_data_output: bool = False


_AllParameters = parameters_model(ServerOptions, _Parameters, omit=JSON_ONLY)


class InferRequest(BaseModel):
    id: str | None = None
    inputs: tuple[_Input]
    outputs: list[_Output] = Field(default_factory=list, max_length=4)
    if TYPE_CHECKING:
        parameters: _Parameters
    else:
        parameters: _AllParameters = _AllParameters()


def read_request(
    body: bytes, json_length: str | None, max_files: int
) -> tuple[InferRequest, list[bytes]]:
    if json_length and not (json_length.isdecimal() and len(json_length) < 12):
        raise InvalidInputError(f"{HEADER_LENGTH} must be a number of bytes")
    end = int(json_length) if json_length else len(body)
    with validating("cannot read the request; its one input is `image`, BYTES of shape [n]"):
        request = InferRequest.model_validate_json(body[:end])
    [tensor] = request.inputs
    if (count := tensor.shape[0]) > max_files:
        raise too_large(f"a request may hold {max_files} files (--max-files)")
    if tensor.parameters.binary_data_size is None:
        files = list(map(from_base64, tensor.data))
    else:
        files = []
        while end < len(body) and len(files) < count:
            start = end + 4
            end = start + int.from_bytes(body[end:start], "little")
            files.append(body[start:end])
    if not files or len(files) != count or end != len(body):
        raise InvalidInputError(f"the data of `image` is not the {count} file(s) of its shape")
    return request, files


def describe_outputs(manifest: Manifest, images: int = -1) -> dict[str, dict[str, Any]]:
    kinds = {
        "probabilities": ("FP32", [images, len(manifest.labels)]),
        "label": ("BYTES", [images]),
        "votes": ("BYTES", [images, len(manifest.members)]),
        "needs_review": ("BOOL", [images]),
    }
    return {name: {"name": name, "datatype": t, "shape": s} for name, (t, s) in kinds.items()}


def write_reply(
    request: InferRequest, manifest: Manifest, predictions: Sequence[Prediction]
) -> Response:
    cast = [{vote.member: vote.label for vote in each.votes} for each in predictions]
    names = manifest.member_names
    values: dict[str, list[Any]] = {
        "probabilities": [p for each in predictions for p in each.probabilities.values()],
        "label": [each.label for each in predictions],
        "votes": [votes.get(name, "") for votes in cast for name in names],
        "needs_review": [each.needs_review for each in predictions],
    }
    described = describe_outputs(manifest, len(predictions))
    wanted: dict[str, bool | None] = {
        each.name: each.parameters.binary_data for each in request.outputs
    }
    outputs, raw = [], []
    for name, binary in (wanted or dict.fromkeys(described)).items():
        if request.parameters.binary_data_output if binary is None else binary:
            raw.append(_pack(values[name], described[name]["datatype"]))
            outputs.append(described[name] | {"parameters": {"binary_data_size": len(raw[-1])}})
        else:
            outputs.append(described[name] | {"data": values[name]})
    reply = {
        "model_name": manifest.name,
        "model_version": str(manifest.version),
        "outputs": outputs,
    }
    head = json.dumps(reply | ({"id": request.id} if request.id else {})).encode()
    if not raw:
        return Response(head, media_type="application/json")
    headers = {HEADER_LENGTH: str(len(head))}
    return Response(b"".join([head, *raw]), 200, headers, "application/octet-stream")


def _pack(values: list[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return np.array(values, "<f4" if datatype == "FP32" else "?").tobytes()
    return b"".join(len(each).to_bytes(4, "little") + each for each in map(str.encode, values))


_EXAMPLE = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": ["BASE64"]}]}


def _route(method: str, path: str) -> Callable[[Any], Any]:
    """Its parameters and body are read by hand, and so described by hand."""
    names = re.findall(r"{(\w+)}", path)
    described: dict[str, Any] = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
    }
    if method == "POST":
        body = {"schema": {"type": "object"}, "example": _EXAMPLE}
        described["requestBody"] = {"required": True, "content": {"application/json": body}}
    return router.api_route(path, methods=[method], openapi_extra=described)


@router.get("")
async def describe_server() -> dict[str, Any]:
    version = metadata.version("polyvote")
    return {"name": "polyvote", "version": version, "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def ready(service: ServiceDep) -> dict[str, bool]:
    await status.ready(service)
    return {"ready": True}


@_route("GET", "/models/{name}")
@_route("GET", "/models/{name}/versions/{version}")
async def describe_model(request: Request, service: ServiceDep) -> dict[str, Any]:
    stored = await asyncio.to_thread(service.registry.look_up, Reference.parse(_reference(request)))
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


@_route("GET", "/models/{name}/ready")
@_route("GET", "/models/{name}/versions/{version}/ready")
async def model_ready(request: Request, service: ServiceDep) -> dict[str, Any]:
    """A version that is not loaded yet counts as ready, since its first request loads it."""
    reference = Reference.parse(_reference(request))
    state = service.model_cache.state(
        (await asyncio.to_thread(service.registry.look_up, reference)).key
    )
    if state.error:
        raise ApiError(503, state.error.code, state.error.message)
    return {"name": reference.name, "ready": True}


@_route("POST", "/models/{name}/infer")
@_route("POST", "/models/{name}/versions/{version}/infer")
async def infer(request: Request) -> Response:
    service: Service = request.app.state.service
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError(415, "unsupported", "send the body as it is: images are compressed already")
    read: list[InferRequest] = []

    async def read_body() -> tuple[list[ImageFile], ServerOptions]:
        length, limits = request.headers.get(HEADER_LENGTH), service.limits
        body, files = read_request(await request.body(), length, limits.max_files)
        read.append(body)
        options = read_options(ServerOptions, body.parameters, limits.max_pixels)
        return [ImageFile(f"image {index}", file) for index, file in enumerate(files)], options

    reply, manifest = await run_request(request, _reference(request), read_body)
    # A tensor has no place for one image's error.
    if failures := [each for each in reply.predictions if isinstance(each, Failure)]:
        raise error_for(failures)
    predictions = [each for each in reply.predictions if isinstance(each, Prediction)]
    return write_reply(read[0], manifest, predictions)


def _reference(request: Request) -> str:
    return "@".join(request.path_params.values())
