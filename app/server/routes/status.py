"""Liveness, readiness and metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from polyvote.app.server.errors import ApiError
from polyvote.app.server.service import ServiceDep
from polyvote.registry import HOW_TO_TRAIN

router = APIRouter(tags=["status"])


class Status(BaseModel):
    status: str
    hint: str | None = None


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


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceDep) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(service.monitor), media_type=CONTENT_TYPE_LATEST)
