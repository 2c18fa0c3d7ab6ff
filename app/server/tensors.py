"""The bodies of the Open Inference Protocol v2: JSON, and after it any binary tensors."""

import base64
import binascii
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, model_validator
from starlette.responses import Response

from polyvote.app.server.errors import too_large
from polyvote.app.server.parameters import parameters_model
from polyvote.common.errors import InvalidInputError
from polyvote.common.options import JSON_ONLY, PredictOptions
from polyvote.common.records import validating
from polyvote.inference.replies import Prediction
from polyvote.models.manifest import Manifest

HEADER_LENGTH = "Inference-Header-Content-Length"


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
    data: list[str] = Field(default_factory=list)
    parameters: _InputParameters = _InputParameters()


class _OutputParameters(_TensorParameters):
    binary_data: bool | None = None


class _Output(BaseModel):
    name: Literal["probabilities", "label", "votes"]
    parameters: _OutputParameters = _OutputParameters()


class _Parameters(BaseModel):
    """Others, such as a priority, are hints that a server may pass over."""

    binary_data_output: bool = False


_AllParameters = parameters_model(PredictOptions, _Parameters, omit=JSON_ONLY)


class InferRequest(BaseModel):
    id: str | None = None
    inputs: tuple[_Input]
    outputs: list[_Output] = Field(default_factory=list, max_length=3)
    if TYPE_CHECKING:
        parameters: _Parameters
    else:
        parameters: _AllParameters = _AllParameters()


def read_request(
    body: bytes, json_length: str | None, most: int
) -> tuple[InferRequest, list[bytes]]:
    if json_length and not (json_length.isdecimal() and len(json_length) < 12):
        raise InvalidInputError(f"{HEADER_LENGTH} must be a number of bytes")
    end = int(json_length) if json_length else len(body)
    with validating("cannot read the request; its one input is `image`, BYTES of shape [n]"):
        request = InferRequest.model_validate_json(body[:end])
    [tensor] = request.inputs
    if (count := tensor.shape[0]) > most:
        raise too_large(f"a request may hold {most} files (--max-files)")
    if tensor.parameters.binary_data_size is None:
        try:
            files = [base64.b64decode(each, validate=True) for each in tensor.data]
        except (binascii.Error, ValueError) as error:
            raise InvalidInputError("in JSON, each image is a file in base64") from error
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
    if datatype == "FP32":
        return np.array(values, "<f4").tobytes()
    return b"".join(len(each).to_bytes(4, "little") + each for each in map(str.encode, values))
