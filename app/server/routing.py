"""Which loaded version answers for each name, and how that changes without a failed request."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from app.server.loaded import LoadedVersion
from app.server.residents import Residents
from polyvote.errors import InvalidInputError, NotFoundError, PolyvoteError
from polyvote.names import Reference
from registry import HOW_TO_TRAIN, Registry

logger = logging.getLogger(__name__)

_POLL_S = 0.25


class Routing:
    def __init__(self, registry: Registry, residents: Residents, default: Reference | None) -> None:
        self._registry, self._residents, self._default = registry, residents, default
        self._routes: dict[Reference, int] = {}
        self._opening: dict[Reference, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()
        self.names: list[str] = []

    async def pick(self, asked: str | None) -> Reference:
        """What a request named, or else the default, or else the only ensemble there is."""
        if asked:
            return Reference.parse(asked)
        if self._default:
            return self._default
        if len(self.names) != 1:
            self.names = await asyncio.to_thread(self._registry.names)
        if not self.names:
            raise NotFoundError(f"there are no ensembles yet; {HOW_TO_TRAIN}")
        if len(self.names) > 1:
            raise InvalidInputError(f"add ?ensemble= with one of {', '.join(self.names[:20])}")
        return Reference(self.names[0])

    @contextlib.asynccontextmanager
    async def using(self, reference: Reference) -> AsyncIterator[LoadedVersion]:
        """The version that the reference stands for, loaded if need be."""
        while not (version := self._routed(reference)):
            if reference not in self._opening:
                self._opening[reference] = task = asyncio.create_task(self._open(reference))
                task.add_done_callback(lambda _: self._opening.pop(reference))
            # Shielded, so that a load outlives the deadline of the request that began it.
            await asyncio.shield(self._opening[reference])
        with version.in_use():
            yield version

    async def load(self, reference: Reference) -> None:
        async with self._changing:
            self._point(reference, await self._load(reference, reference))

    async def move_alias(self, alias: Reference, number: int | None) -> None:
        """Load, warm, switch, drain. With no number, go back to the version before."""
        name, target = alias.name, str(alias.target)
        async with self._changing:
            rollback = number is None
            if number is None:
                number = await asyncio.to_thread(self._registry.rollback_target, name, target)
            version_id = await self._load(Reference(name, number), alias)
            await asyncio.to_thread(
                self._registry.move_alias, name, target, number, rollback=rollback
            )
            self._point(alias, version_id)

    async def unload(self, version_ids: set[int]) -> None:
        async with self._changing:
            for version_id in version_ids:
                self._residents.unload(version_id)

    async def follow_registry(self) -> None:
        """Keep up with what other processes do to the registry, until cancelled."""
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                await self.refresh()
            except Exception:  # what is loaded goes on serving
                logger.exception("cannot follow the registry")

    async def refresh(self) -> None:
        known = set(self._residents.loaded)  # before the reading, which may be older than a load
        current = await asyncio.to_thread(self._registry.version_ids)
        self.names = sorted({reference.name for reference in current})
        for deleted in known - set(current.values()):
            self._residents.unload(deleted)
        for reference, version_id in list(self._routes.items()):
            if current.get(reference) != version_id or not self._routed(reference):
                await self._follow(reference, current.get(reference))

    async def _follow(self, reference: Reference, wanted: int | None) -> None:
        if wanted is None or not self._routed(reference):
            self._routes.pop(reference, None)  # the next request looks it up afresh
        elif not self._residents.recent_failure(wanted):
            # A failure is logged and shown in the version's state, and the old one goes on.
            with contextlib.suppress(PolyvoteError):
                await self.load(reference)

    async def _open(self, reference: Reference) -> None:
        # A wrong name, or another name for a loaded version, need not wait for others' loads.
        stored = await asyncio.to_thread(self._registry.resolve, reference)
        if stored.id in self._residents.loaded:
            if not self._routed(reference):
                self._routes[reference] = stored.id
        elif failure := self._residents.recent_failure(stored.id):
            raise type(failure)(str(failure))
        else:
            await self.load(reference)

    async def _load(self, version: Reference, route: Reference) -> int:
        stored = await asyncio.to_thread(self._registry.resolve, version)
        await self._residents.load(stored, replaces=self._routes.get(route))
        return stored.id

    def _routed(self, reference: Reference) -> LoadedVersion | None:
        return self._residents.loaded.get(self._routes.get(reference, -1))

    def _point(self, reference: Reference, version_id: int) -> None:
        old = self._routes.get(reference)
        self._routes[reference] = version_id
        if old is not None and old not in self._routes.values():
            self._residents.unload(old)
