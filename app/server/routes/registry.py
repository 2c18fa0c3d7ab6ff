"""`/ensembles` and `/members`: describing and changing what the registry holds."""

import asyncio
import pathlib
import shutil
import tempfile
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, File, Path, Query, Request, UploadFile
from pydantic import BaseModel, Field

from polyvote.app.parsing import parse_stated
from polyvote.app.server.service import Service, ServiceDep
from polyvote.app.summaries import EnsembleSummary, LoadState, summarise
from polyvote.common.errors import ConflictError, InvalidInputError
from polyvote.common.options import MAX_MEMBERS
from polyvote.common.records import (
    LIVE,
    MAX_VERSION,
    NAME_PATTERN,
    Name,
    Record,
    Reference,
    check_alias,
)
from polyvote.exchange.description import Stated
from polyvote.exchange.onnx_check import adopt_model
from polyvote.models.manifest import Manifest, Member
from polyvote.models.variants import Variant
from polyvote.registry import EnsembleEntry, Registry, storage_errors


async def _refuse_unknown_parameters(request: Request) -> None:
    """Otherwise `DELETE /ensembles/name?version=2` would delete every version."""
    known = [field.alias for field in request.scope["route"].dependant.query_params]
    if request.method != "GET" and (unknown := set(request.query_params) - set(known)):
        takes = ", ".join(known) or "no query parameters"
        raise InvalidInputError(f"cannot use {min(unknown)[:40]!r}: this route takes {takes}")


router = APIRouter(dependencies=[Depends(_refuse_unknown_parameters)])


NameInPath = Annotated[str, Path(pattern=NAME_PATTERN)]
NumberInPath = Annotated[int, Path(ge=1, le=MAX_VERSION)]
NumberInQuery = Annotated[int | None, Query(ge=1, le=MAX_VERSION)]
Force = Annotated[bool, Query(description="Delete even what an alias points at.")]


class EnsembleList(BaseModel):
    ensembles: list[EnsembleSummary]


class VersionDetail(Manifest):
    aliases: list[str]
    variants: dict[str, Variant]
    load: LoadState


class NewVersion(Record):
    name: Name
    members: list[Name] = Field(min_length=1, max_length=MAX_MEMBERS, description="Their ids.")
    fusion: str = "mean"
    promote: bool = Field(False, description="A name's first version goes live in any case.")


class Precondition(Record):
    expected_version: int | None = Field(
        None,
        ge=0,
        le=MAX_VERSION,
        strict=True,
        description="Refuse with 409 unless the alias is at this version; 0 for none.",
    )


class Target(Precondition):
    version: int = Field(ge=1, le=MAX_VERSION, strict=True)
    force: bool = Field(False, strict=True, description="Even if it was found clearly worse.")


class Rollback(Precondition):
    version: int | None = Field(
        None,
        ge=1,
        le=MAX_VERSION,
        strict=True,
        description="Refuse with 409 unless this is the version to go back to.",
    )


@router.get("/ensembles", tags=["ensembles"])
async def list_ensembles(service: ServiceDep) -> EnsembleList:
    entries = await asyncio.to_thread(service.registry.describe_all)
    return EnsembleList(ensembles=await _summaries(service, entries))


@router.post("/ensembles", status_code=201, tags=["ensembles"])
async def create_version(new: NewVersion, service: ServiceDep) -> VersionDetail:
    """Make a version out of registered members."""
    registry = service.registry
    bundle = await asyncio.to_thread(registry.combine, new.name, new.members, new.fusion)
    manifest = await asyncio.to_thread(registry.add_version, bundle)
    if new.promote:
        try:
            await service.versions.move_alias(Reference(new.name), manifest.version)
        except ConflictError as error:
            raise type(error)(f"{manifest.reference} was made, but cannot load: {error}") from error
    await service.versions.refresh()
    return await _detail(service, Reference(new.name, manifest.version))


@router.get("/ensembles/{name}", tags=["ensembles"])
async def describe_ensemble(name: NameInPath, service: ServiceDep) -> EnsembleSummary:
    entry = await asyncio.to_thread(service.registry.describe, name)
    return (await _summaries(service, [entry]))[0]


@router.get("/ensembles/{name}/versions/{number}", tags=["ensembles"])
async def describe_version(
    name: NameInPath, number: NumberInPath, service: ServiceDep
) -> VersionDetail:
    return await _detail(service, Reference(name, number))


@router.put("/ensembles/{name}/aliases/{alias}", tags=["ensembles"])
async def move_alias(
    name: NameInPath, alias: NameInPath, target: Target, service: ServiceDep
) -> VersionDetail:
    """Load and warm the version, then switch to it. If it fails to load, nothing changes."""
    reference = Reference(name, check_alias(alias))
    # First, so that a stale caller is not asked to force its way past a version it has not seen.
    await asyncio.to_thread(service.registry.expect_alias, name, alias, target.expected_version)
    check = service.registry.check_promotion
    await asyncio.to_thread(check, name, alias, target.version, force=target.force)
    await service.versions.move_alias(reference, target.version, target.expected_version)
    return await _detail(service, Reference(name, target.version))


@router.delete("/ensembles/{name}/aliases/{alias}", status_code=204, tags=["ensembles"])
async def remove_alias(
    name: NameInPath, alias: NameInPath, service: ServiceDep, expected_version: NumberInQuery = None
) -> None:
    """Remove an alias other than `live`, unless it has left `expected_version`. Versions stay."""
    await asyncio.to_thread(service.registry.remove_alias, name, alias, expected_version)
    await service.versions.refresh()


@router.post("/ensembles/{name}/rollback", tags=["ensembles"])
async def roll_back(
    name: NameInPath, service: ServiceDep, alias: Name = LIVE, only: Rollback | None = None
) -> VersionDetail:
    """Undo the last promotion."""
    reference = Reference(name, check_alias(alias))
    expected, wanted = (only.expected_version, only.version) if only else (None, None)
    await service.versions.move_alias(reference, wanted, expected, rollback=True)
    return await _detail(service, reference)


@router.post("/ensembles/{name}/load", tags=["ensembles"])
async def load(
    name: NameInPath, service: ServiceDep, version: NumberInQuery = None
) -> VersionDetail:
    """Load a version, by default the live one, ahead of its first request."""
    reference = Reference(name, version or LIVE)
    await service.versions.load(reference)
    return await _detail(service, reference)


@router.post("/ensembles/{name}/unload", tags=["ensembles"])
async def unload(
    name: NameInPath, service: ServiceDep, version: NumberInQuery = None
) -> EnsembleSummary:
    """Free the memory of one version, or of all. The next request for one loads it again."""
    if version:
        await asyncio.to_thread(service.registry.look_up, Reference(name, version))
    for key, loaded in list(service.model_cache.loaded.items()):
        manifest = loaded.ensemble.manifest
        if manifest.name == name and version in (None, manifest.version):
            service.model_cache.unload(key)
    return await describe_ensemble(name, service)


@router.delete("/ensembles/{name}", status_code=204, tags=["ensembles"])
async def delete_ensemble(name: NameInPath, service: ServiceDep, force: Force = False) -> None:
    await asyncio.to_thread(service.registry.delete, name, force=force)
    await service.versions.refresh()


@router.delete("/ensembles/{name}/versions/{number}", status_code=204, tags=["ensembles"])
async def delete_version(
    name: NameInPath, number: NumberInPath, service: ServiceDep, force: Force = False
) -> None:
    await asyncio.to_thread(service.registry.delete, name, number, force=force)
    await service.versions.refresh()


async def _summaries(service: Service, entries: list[EnsembleEntry]) -> list[EnsembleSummary]:
    ids = await asyncio.to_thread(service.registry.version_ids)
    summaries = [summarise(entry) for entry in entries]
    names = {entry.name for entry in entries}
    listed = {version_id for reference, version_id in ids.items() if reference.name in names}
    keys = await asyncio.to_thread(service.registry.version_keys, listed)
    for summary in summaries:
        for version in summary.versions:
            version_id = ids.get(Reference(summary.name, version.version), -1)
            version.load = service.model_cache.state(keys.get(version_id, ""))
    return summaries


async def _detail(service: Service, reference: Reference) -> VersionDetail:
    stored = await asyncio.to_thread(service.registry.look_up, reference)
    ids = await asyncio.to_thread(service.registry.version_ids)
    targets = (each.target for each, version_id in ids.items() if version_id == stored.id)
    return VersionDetail(
        **dict(stored.bundle.manifest),
        aliases=[target for target in targets if isinstance(target, str)],
        variants=dict(stored.bundle.variants),
        load=service.model_cache.state(stored.key),
    )


class MemberEntry(BaseModel):
    id: str
    member: Member

    @classmethod
    def of(cls, member: Member) -> Self:
        return cls(id=member.id, member=member)


class AddedMember(MemberEntry):
    notes: tuple[str, ...] = Field(description="What was found, adapted and assumed.")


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
    bgr: bool | None = _optional("Whether it takes blue first, as OpenCV.")


@router.get("/members", tags=["members"])
async def list_members(service: ServiceDep) -> MemberList:
    members = await asyncio.to_thread(service.registry.members)
    return MemberList(members=[MemberEntry.of(member) for member in members])


@router.post("/members", status_code=201, tags=["members"])
async def upload_member(service: ServiceDep, form: Annotated[NewMember, File()]) -> AddedMember:
    """Register an ONNX file, once it has passed a trial run in a process of its own."""
    stated = parse_stated(form.labels, form.size, form.mean, form.std, form.resampling, form.bgr)
    async with service.checking_model:  # each trial may take gigabytes
        return await asyncio.to_thread(_register, service.registry, form.file, stated)


@router.delete("/members/{member_id}", status_code=204, tags=["members"])
async def delete_member(member_id: Name, service: ServiceDep) -> None:
    """Delete a member that no version uses."""
    await asyncio.to_thread(service.registry.delete_member, member_id)


def _register(registry: Registry, upload: UploadFile, stated: Stated) -> AddedMember:
    with storage_errors(registry.home), tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "upload.onnx")
        with path.open("wb") as copy:
            shutil.copyfileobj(upload.file, copy)
        adopted = adopt_model(path, stated, path.parent, upload.filename or path.name)
        registry.add_member(adopted.member, adopted.path)
    return AddedMember(id=adopted.member.id, member=adopted.member, notes=adopted.notes)
