"""`/members`: the networks that versions are made of."""

import asyncio
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any, Self

from fastapi import APIRouter, File, UploadFile
from pydantic import BaseModel, Field

from polyvote.app.parsing import parse_stated
from polyvote.app.server.routes.strict import KnownQuery
from polyvote.app.server.service import TheService
from polyvote.common.records import Name, Record
from polyvote.exchange.onnx_check import Stated, describe_model
from polyvote.models.manifest import Member
from polyvote.registry import Registry, storage_errors

router = APIRouter(prefix="/members", tags=["members"], dependencies=[KnownQuery])


class MemberEntry(BaseModel):
    id: str
    member: Member

    @classmethod
    def of(cls, member: Member) -> Self:
        return cls(id=member.id, member=member)


class MemberList(BaseModel):
    members: list[MemberEntry]


def _optional(description: str) -> Any:
    # Without an empty example, /docs fills the field in with "string".
    return Field(None, description=description, examples=[""])


class NewMember(Record):
    file: UploadFile = Field(json_schema_extra={"format": "binary"})
    labels: str | None = _optional("a,b,c in the order of the outputs.")
    size: int | None = _optional("The input's side, if it is free.")
    mean: str | None = _optional("R,G,B on 0 to 1. By default, ImageNet's.")
    std: str | None = _optional("R,G,B on 0 to 1. By default, ImageNet's.")
    resampling: str | None = _optional("nearest, bilinear, bicubic or lanczos.")


@router.get("")
async def list_members(service: TheService) -> MemberList:
    members = await asyncio.to_thread(service.registry.members)
    return MemberList(members=[MemberEntry.of(member) for member in members])


@router.post("", status_code=201)
async def upload_member(service: TheService, form: Annotated[NewMember, File()]) -> MemberEntry:
    """Register an ONNX file, once it has passed a trial run in a process of its own."""
    stated = parse_stated(form.labels, form.size, form.mean, form.std, form.resampling)
    async with service.checking_model:  # each trial may take gigabytes
        member = await asyncio.to_thread(_register, service.registry, form.file, stated)
    return MemberEntry.of(member)


@router.delete("/{member_id}", status_code=204)
async def delete_member(member_id: Name, service: TheService) -> None:
    """Delete a member that no version uses."""
    await asyncio.to_thread(service.registry.delete_member, member_id)


def _register(registry: Registry, upload: UploadFile, stated: Stated) -> Member:
    with storage_errors(registry.home), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "upload.onnx")
        with path.open("wb") as copy:
            shutil.copyfileobj(upload.file, copy)
        member = describe_model(path, stated, upload.filename)
        registry.add_member(member, path)
    return member
