"""Which loaded version answers for each name, and how that changes without a failed request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from polyvote.app.server.errors import ApiError
from polyvote.app.server.loaded_version import LoadedVersion
from polyvote.app.server.model_cache import MemoryBudgetError, ModelCache
from polyvote.common.errors import InvalidInputError, NotFoundError, PolyvoteError
from polyvote.common.machine import Stopwatch
from polyvote.common.records import Reference
from polyvote.registry import HOW_TO_TRAIN, Registry, StoredVersion

logger = logging.getLogger(__name__)

_POLL_S = 0.25
_PRUNE_EVERY_S = 60
LINGER_S = 60


class VersionRouter:
    def __init__(
        self, registry: Registry, cache: ModelCache, default: Reference | None, max_waiting: int
    ) -> None:
        self._registry, self._cache, self.default = registry, cache, default
        self._routes: dict[Reference, str] = {}
        self._version_ids: set[int] = set()
        self._since_pruning = Stopwatch()
        self._superseded: set[str] = set()
        self._following: dict[Reference, asyncio.Task[None]] = {}
        self._switching = asyncio.Lock()  # never held during a load
        self._max_waiting, self._waiting = max_waiting, 0
        self.names: list[str] = []
        self.numbers: dict[Reference, int] = {}
        """The version that each alias pointed at, when the registry was last read."""
        self.default_problem: str | None = None
        """Why the default ensemble cannot answer, from when it is gone until it is loaded again."""

    async def pick(self, named: str | None) -> Reference:
        """What a request named, or else the default, or else the only ensemble there is."""
        if named:
            return Reference.parse(named)
        if self.default:
            return self.default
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
            if self._waiting >= self._max_waiting:
                raise ApiError(
                    503, "not_ready", "too many requests are waiting for a version to load", 5
                )
            self._waiting += 1
            try:
                # Shielded, so that a load outlives the deadline of the request that began it.
                await asyncio.shield(self._follow(reference))
            finally:
                self._waiting -= 1
        with version.in_use():
            yield version

    @contextlib.asynccontextmanager
    async def using_spare(self, reference: Reference) -> AsyncIterator[LoadedVersion]:
        """As `using`, for work that must not cost another version its memory."""
        while not (version := self._routed(reference)):
            stored = await asyncio.to_thread(self._registry.resolve, reference)
            self._cache.require_spare_memory(stored)
            await asyncio.shield(self._follow(reference))
        with version.in_use(spare=True):
            yield version

    async def load(self, reference: Reference, *, retry: bool = True) -> None:
        """Load what the registry says that the reference stands for, and route to it."""
        stored = await self._look_up(reference)
        replaces = self._routes.get(reference)
        async with self._cache.holding(stored, replaces, retry=retry), self._switching:
            if (await self._look_up(reference)).key == stored.key:  # it may have moved meanwhile
                self._point(reference, stored.key)

    async def move_alias(
        self,
        alias: Reference,
        number: int | None,
        expected: int | None = None,
        *,
        rollback: bool = False,
    ) -> None:
        """Load, warm, switch, drain. A `rollback` needs no number, but is held to any given."""
        name, target = alias.name, str(alias.target)
        await asyncio.to_thread(self._registry.expect_alias, name, target, expected)
        if number is None:
            number = await asyncio.to_thread(self._registry.rollback_target, name, target)
        stored = await self._look_up(Reference(name, number))
        replaces = self._routes.get(alias)
        async with self._cache.holding(stored, replaces, retry=True), self._switching:
            move = self._registry.move_alias
            await asyncio.to_thread(
                move, name, target, number, rollback=rollback, expected=expected
            )
            self._point(alias, stored.key)
            self.numbers[alias] = number

    async def follow_registry(self) -> None:
        """Keep up with what other processes do to the registry, until cancelled."""
        failing = False
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                await self.refresh()
            except Exception:  # what is loaded goes on serving
                if not failing:
                    logger.exception("cannot follow the registry")
                failing = True
            else:
                if failing:
                    logger.info("following the registry again")
                failing = False

    async def refresh(self) -> None:
        async with self._switching:
            # First, since a later load may be newer than the reading.
            loaded = {
                key: Reference(version.ensemble.manifest.name, version.ensemble.manifest.version)
                for key, version in self._cache.loaded.items()
            }
            ids, keys = await asyncio.to_thread(self._read, {*self._routes, *loaded.values()})
            self.names = sorted({reference.name for reference in ids})
            numbers = {ids[each]: each.target for each in ids if isinstance(each.target, int)}
            self.numbers = {
                each: numbers[ids[each]] for each in ids if isinstance(each.target, str)
            }
            for reference, key in list(self._routes.items()):
                if reference not in ids or not self._routed(reference):
                    del self._routes[reference]  # the next request looks it up afresh
                elif keys.get(ids[reference]) != key:
                    self._follow(reference)
            if self.default and self.default not in ids:
                self.default_problem = "the default ensemble is not in the registry"
            elif self.default and self.default_problem:
                self._follow(self.default)
            # A deleted version still serves its aliases until their new versions are ready.
            for deleted in loaded.keys() - {*keys.values(), *self._routes.values()}:
                self._cache.unload(deleted)
            self._unload_superseded()
        known, self._version_ids = self._version_ids, set(ids.values())
        # Other machines delete feedback too, which no version shows.
        if known - self._version_ids or self._since_pruning.ms > 1000 * _PRUNE_EVERY_S:
            self._since_pruning = Stopwatch()
            await asyncio.to_thread(self._registry.prune_cache)

    def _read(self, in_use: set[Reference]) -> tuple[dict[Reference, int], dict[int, str]]:
        """Every reference's row, and the keys of the rows in use: only their manifests are read."""
        ids = self._registry.version_ids()
        return ids, self._registry.version_keys({ids[each] for each in in_use & ids.keys()})

    def _follow(self, reference: Reference) -> asyncio.Task[None]:
        """One load in the background for each reference, however many wait for it."""

        async def follow() -> None:
            try:
                await self.load(reference, retry=False)
            except PolyvoteError as error:
                lasting = not (isinstance(error, MemoryBudgetError) or self._routed(reference))
                if reference == self.default and lasting:
                    self.default_problem = f"the default ensemble cannot be loaded ({error.code})"
                raise
            finally:
                del self._following[reference]

        if reference not in self._following:
            self._following[reference] = task = asyncio.create_task(follow())
            # Nobody need wait for it: a failed load is logged, and shown in the version's state.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._following[reference]

    async def _look_up(self, reference: Reference) -> StoredVersion:
        return await asyncio.to_thread(self._registry.look_up, reference)

    def _routed(self, reference: Reference) -> LoadedVersion | None:
        return self._cache.loaded.get(self._routes.get(reference, ""))

    def _point(self, reference: Reference, key: str) -> None:
        old = self._routes.get(reference)
        self._routes[reference] = key
        if reference == self.default:
            self.default_problem = None
        if old is not None and old not in self._routes.values():
            self._cache.unload(old)
        elif old is not None:
            self._superseded.add(old)

    def _unload_superseded(self) -> None:
        """A version that an alias has left stays for those who ask by number, until they stop."""
        wanted = {
            key
            for reference, key in self._routes.items()
            if isinstance(reference.target, str) or reference == self.default
        }
        self._superseded &= self._cache.loaded.keys() - wanted
        for key in self._superseded:
            version = self._cache.loaded[key]
            if version.idle and time.monotonic() - version.last_used > LINGER_S:
                self._cache.unload(key)
