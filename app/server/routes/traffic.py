"""What the server has learned from its recent traffic: drift, and a shadow version's answers."""

import asyncio

from fastapi import APIRouter

from polyvote.app.server.routes.registry import NameInPath, NumberInQuery
from polyvote.app.server.service import ServiceDep
from polyvote.app.server.shadow import SHADOW, ShadowReport
from polyvote.common.errors import NotFoundError
from polyvote.common.records import LIVE, Reference
from polyvote.inference.drift import DriftMonitor, DriftReport

router = APIRouter(tags=["traffic"])


@router.get("/ensembles/{name}/drift")
async def drift(
    name: NameInPath, service: ServiceDep, version: NumberInQuery = None
) -> DriftReport:
    """Compare the latest images of a version, by default the live one, with its held-out images."""
    stored = await asyncio.to_thread(service.registry.look_up, Reference(name, version or LIVE))
    loaded = service.model_cache.loaded.get(stored.key)
    return (loaded.drift if loaded else DriftMonitor(stored.bundle.manifest)).report()


@router.get("/ensembles/{name}/shadow")
async def shadow(name: NameInPath, service: ServiceDep) -> ShadowReport:
    """Where the version with the alias `shadow` has disagreed with the live one."""
    await service.versions.refresh()
    if not (report := service.shadow.report(name)):
        raise NotFoundError(
            f"{name} has no {SHADOW} version beside a live one; choose one with "
            f"`polyvote ensembles promote {name}@VERSION --alias {SHADOW}`"
        )
    return report
