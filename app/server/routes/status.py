"""Liveness, readiness, metrics, and what a client may do."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from polyvote.app.credentials import Role
from polyvote.app.server.errors import ApiError
from polyvote.app.server.service import ServiceDep
from polyvote.registry import HOW_TO_TRAIN

router = APIRouter(tags=["status"])


class Status(BaseModel):
    status: str
    hint: str | None = None


class Session(BaseModel):
    role: Role | None = Field(
        description="Which credential was sent. Null for none, or a wrong one."
    )
    default_ensemble: str | None = Field(description="As NAME@VERSION or NAME@ALIAS.")
    review_queue: int = Field(description="How many images it keeps for each ensemble.")


@router.get("/health", response_model_exclude_none=True)
async def health() -> Status:
    """The process is alive."""
    return Status(status="ok")


@router.get("/ready", response_model_exclude_none=True)
async def ready(service: ServiceDep) -> Status:
    """The default ensemble can answer. An empty registry is ready, and says how to train."""
    if not service.ready:
        raise ApiError(503, "not_ready", "the default ensemble is loading", retry_after_s=1)
    if problem := service.versions.default_problem:
        raise ApiError(503, "not_ready", problem, retry_after_s=1)
    hint = None if service.versions.names else f"there are no ensembles yet; {HOW_TO_TRAIN}"
    return Status(status="ready", hint=hint)


@router.get("/session")
async def session(request: Request, service: ServiceDep) -> Session:
    """What the client may do, and the settings that bear on it."""
    default = service.versions.default
    return Session(
        role=request.scope["role"],
        default_ensemble=str(default) if default else None,
        review_queue=service.monitoring.review_queue,
    )


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceDep) -> Response:
    """In Prometheus's text format."""
    service.monitor.show_drift(each.drift.report() for each in service.model_cache.loaded.values())
    return Response(generate_latest(service.monitor), media_type=CONTENT_TYPE_LATEST)
