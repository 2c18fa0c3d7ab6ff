"""Liveness, readiness and metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from polyvote.app.server.errors import RefusalError
from polyvote.app.server.service import TheService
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
async def ready(service: TheService) -> Status:
    """The default ensemble can answer. An empty registry is ready, and says how to train."""
    if not service.ready:
        raise RefusalError(503, "not_ready", "the default ensemble is loading", retry_after_s=1)
    if problem := service.routing.default_problem:
        raise RefusalError(503, "not_ready", problem, retry_after_s=1)
    hint = None if service.routing.names else f"there are no ensembles yet; {HOW_TO_TRAIN}"
    return Status(status="ready", hint=hint)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: TheService) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(service.monitor), media_type=CONTENT_TYPE_LATEST)
