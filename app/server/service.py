"""The parts that a running server is made of."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from fastapi import Depends, Request

from polyvote.app.server.model_cache import ModelCache
from polyvote.app.server.monitoring import Monitor
from polyvote.app.server.review_queue import ReviewQueue
from polyvote.app.server.shadow import Shadow
from polyvote.app.server.version_router import VersionRouter
from polyvote.app.settings import Limits, Monitoring
from polyvote.common.errors import ConflictError, PolyvoteError
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference
from polyvote.registry import HOW_TO_TRAIN, Registry

logger = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        registry: Registry,
        default: Reference | None,
        options: EngineOptions,
        limits: Limits,
        monitoring: Monitoring,
        replica: str | None = None,
    ) -> None:
        """`replica` names it among several behind Ray's proxy."""
        self.replica, self.monitoring = replica, monitoring
        self.registry, self.limits, self._default = registry, limits, default
        self.monitor = Monitor(replica)
        self.model_cache = ModelCache(registry, options, limits, self.monitor)
        self.versions = VersionRouter(registry, self.model_cache, default, limits.max_queue)
        self.checking_model = asyncio.Lock()
        self.review_queue = ReviewQueue(registry.feedback, monitoring)
        self.shadow = Shadow(self.versions, self.model_cache, monitoring.shadow_share)
        self.ready = False
        if monitoring.review_queue:
            self.require_lasting_storage()

    def require_lasting_storage(self) -> None:
        """A replica's own disk may be gone tomorrow, and no other machine can read it."""
        if self.replica and self.registry.keeps_images_local:
            raise ConflictError(
                "on a cluster, feedback and the review queue need --share-probes, which lets "
                "images go to the shared store"
            )

    @contextlib.asynccontextmanager
    async def running(self, on_failure: Callable[[Exception], None]) -> AsyncIterator[None]:
        """Start in the background, so that /health answers while the default ensemble loads."""

        async def run() -> None:
            try:
                if not self.ready:
                    await self.get_ready()
            except Exception as error:
                return on_failure(error)
            return await self.versions.follow_registry()

        task = asyncio.create_task(run())
        yield
        task.cancel()
        await self.shadow.close()
        await self.review_queue.close()
        await self.model_cache.close()

    async def get_ready(self) -> None:
        await self.versions.refresh()
        if self._default:
            await self.versions.load(self._default)
        elif len(self.versions.names) == 1:
            with contextlib.suppress(PolyvoteError):  # nobody asked for it by name
                await self.versions.load(Reference(self.versions.names[0]))
        elif not self.versions.names:
            logger.info("there are no ensembles yet; %s", HOW_TO_TRAIN)
        self.ready = True
        logger.info("ready")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
