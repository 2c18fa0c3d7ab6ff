"""`/ensembles`: describing, making, switching, loading and deleting versions."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field

from polyvote.app.server.routes.strict import KnownQuery
from polyvote.app.server.service import Service, TheService
from polyvote.app.summaries import EnsembleSummary, LoadState, summarise
from polyvote.common.errors import ConflictError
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
from polyvote.models.manifest import Manifest
from polyvote.models.variants import Variant
from polyvote.registry import EnsembleEntry

router = APIRouter(prefix="/ensembles", tags=["ensembles"], dependencies=[KnownQuery])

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


@router.get("")
async def list_ensembles(service: TheService) -> EnsembleList:
    entries = await asyncio.to_thread(service.registry.describe_all)
    return EnsembleList(ensembles=await _summaries(service, entries))


@router.post("", status_code=201)
async def create_version(new: NewVersion, service: TheService) -> VersionDetail:
    """Make a version out of registered members."""
    registry = service.registry
    bundle = await asyncio.to_thread(registry.combine, new.name, new.members, new.fusion)
    manifest = await asyncio.to_thread(registry.add_version, bundle)
    if new.promote:
        try:
            await service.routing.move_alias(Reference(new.name), manifest.version)
        except ConflictError as error:
            raise type(error)(f"{manifest.reference} was made, but cannot load: {error}") from error
    await service.routing.refresh()
    return await _detail(service, Reference(new.name, manifest.version))


@router.get("/{name}")
async def describe_ensemble(name: NameInPath, service: TheService) -> EnsembleSummary:
    entry = await asyncio.to_thread(service.registry.describe, name)
    return (await _summaries(service, [entry]))[0]


@router.get("/{name}/versions/{number}")
async def describe_version(
    name: NameInPath, number: NumberInPath, service: TheService
) -> VersionDetail:
    return await _detail(service, Reference(name, number))


@router.put("/{name}/aliases/{alias}")
async def move_alias(
    name: NameInPath, alias: NameInPath, target: Target, service: TheService
) -> VersionDetail:
    """Load and warm the version, then switch to it. If it fails to load, nothing changes."""
    reference = Reference(name, check_alias(alias))
    await service.routing.move_alias(reference, target.version, target.expected_version)
    return await _detail(service, Reference(name, target.version))


@router.delete("/{name}/aliases/{alias}", status_code=204)
async def remove_alias(name: NameInPath, alias: NameInPath, service: TheService) -> None:
    """Remove an alias other than `live`. Its version stays."""
    await asyncio.to_thread(service.registry.remove_alias, name, alias)
    await service.routing.refresh()


@router.post("/{name}/rollback")
async def roll_back(
    name: NameInPath, service: TheService, alias: Name = LIVE, only: Precondition | None = None
) -> VersionDetail:
    """Undo the last promotion."""
    reference = Reference(name, check_alias(alias))
    await service.routing.move_alias(reference, None, only.expected_version if only else None)
    return await _detail(service, reference)


@router.post("/{name}/load")
async def load(
    name: NameInPath, service: TheService, version: NumberInQuery = None
) -> VersionDetail:
    """Load a version, by default the live one, ahead of its first request."""
    reference = Reference(name, version or LIVE)
    await service.routing.load(reference)
    return await _detail(service, reference)


@router.post("/{name}/unload")
async def unload(
    name: NameInPath, service: TheService, version: NumberInQuery = None
) -> EnsembleSummary:
    """Free the memory of one version, or of all. The next request for one loads it again."""
    if version:
        await asyncio.to_thread(service.registry.look_up, Reference(name, version))
    for key, loaded in list(service.residents.loaded.items()):
        manifest = loaded.ensemble.manifest
        if manifest.name == name and version in (None, manifest.version):
            service.residents.unload(key)
    return await describe_ensemble(name, service)


@router.delete("/{name}", status_code=204)
async def delete_ensemble(name: NameInPath, service: TheService, force: Force = False) -> None:
    await asyncio.to_thread(service.registry.delete, name, force=force)
    await service.routing.refresh()


@router.delete("/{name}/versions/{number}", status_code=204)
async def delete_version(
    name: NameInPath, number: NumberInPath, service: TheService, force: Force = False
) -> None:
    await asyncio.to_thread(service.registry.delete, name, number, force=force)
    await service.routing.refresh()


async def _summaries(service: Service, entries: list[EnsembleEntry]) -> list[EnsembleSummary]:
    ids = await asyncio.to_thread(service.registry.version_ids)
    summaries = [summarise(entry) for entry in entries]
    names = {entry.name for entry in entries}
    listed = {version_id for reference, version_id in ids.items() if reference.name in names}
    keys = await asyncio.to_thread(service.registry.version_keys, listed)
    for summary in summaries:
        for version in summary.versions:
            version_id = ids.get(Reference(summary.name, version.version), -1)
            version.load = service.residents.state(keys.get(version_id, ""))
    return summaries


async def _detail(service: Service, reference: Reference) -> VersionDetail:
    stored = await asyncio.to_thread(service.registry.look_up, reference)
    ids = await asyncio.to_thread(service.registry.version_ids)
    targets = (each.target for each, version_id in ids.items() if version_id == stored.id)
    return VersionDetail(
        **dict(stored.bundle.manifest),
        aliases=[target for target in targets if isinstance(target, str)],
        variants=dict(stored.bundle.variants),
        load=service.residents.state(stored.key),
    )
