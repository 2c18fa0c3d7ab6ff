"""The model cache: loads versions within a memory budget, and evicts the least recently used."""

import asyncio
import contextlib
import copy
import functools
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from polyvote.app.server.loaded_version import ExplainJob, LoadedVersion
from polyvote.app.server.monitoring import Monitor
from polyvote.app.settings import MEBIBYTE, Limits
from polyvote.app.summaries import LoadState
from polyvote.common.errors import ConflictError, EngineError, PolyvoteError
from polyvote.common.machine import usable_cores, usable_memory_bytes
from polyvote.common.options import EngineOptions
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.replies import Problem
from polyvote.models.manifest import Bundle
from polyvote.registry import Registry, StoredVersion

logger = logging.getLogger(__name__)

RETRY_AFTER_FAILURE_S = 10
_DEFAULT_SHARE_OF_MEMORY = 0.7


class MemoryBudgetError(ConflictError):
    """A version does not fit beside the ones that are in use."""

    code = "memory_budget"


class ModelCache:
    """Versions are known by their `StoredVersion.key`."""

    def __init__(
        self, registry: Registry, options: EngineOptions, limits: Limits, monitor: Monitor
    ) -> None:
        self._registry, self._options = registry, options
        self._limits, self._monitor = limits, monitor
        default_budget = int(_DEFAULT_SHARE_OF_MEMORY * usable_memory_bytes())
        self._budget_bytes = (limits.memory_budget_mb or 0) * MEBIBYTE or default_budget
        self._decoders = ThreadPoolExecutor(usable_cores(), "decode")
        # A thread of its own, so that plain requests never wait behind an explanation.
        self._explain_thread = ThreadPoolExecutor(1, "explain")
        self.loaded: dict[str, LoadedVersion] = {}
        self._draining: dict[asyncio.Task[None], LoadedVersion] = {}
        self._one_load_at_a_time = asyncio.Lock()
        self._one_explanation_at_a_time = asyncio.Lock()
        self._loading_bytes = self._explaining_bytes = 0
        self._explaining: LoadedVersion | None = None
        self._loading: str | None = None
        self._failures: dict[str, tuple[PolyvoteError, float]] = {}

    def state(self, key: str) -> LoadState:
        if version := self.loaded.get(key):
            ensemble = version.ensemble
            return LoadState(
                state="loaded", runtime=ensemble.runtime, reason=ensemble.selection.reason
            )
        if key == self._loading:
            return LoadState(state="loading")
        if failure := self._failures.get(key):
            return LoadState(state="failed", error=Problem.of(failure[0]))
        return LoadState()

    def idle_for(self, seconds: float) -> bool:
        since = time.monotonic() - seconds
        return not self._loading and all(v.idle and v.last_used < since for v in self._in_memory())

    def require_spare_memory(self, stored: StoredVersion) -> None:
        """Raise unless the version is loaded, or can be without unloading another."""
        if stored.key not in self.loaded and _estimate_bytes(stored.bundle) > self._free_bytes():
            raise MemoryBudgetError(
                f"{stored.bundle.manifest.reference} does not fit beside the loaded versions "
                "(--memory-budget-mb)"
            )

    @contextlib.asynccontextmanager
    async def holding(
        self, stored: StoredVersion, replaces: str | None, *, retry: bool
    ) -> AsyncIterator[None]:
        """Load and warm a version, and keep the next load from evicting it before it is routed.

        The version that it `replaces` stays, in case this one fails. Unless told to `retry`, it
        raises a recent failure instead of trying again.
        """
        if stored.key not in self.loaded:
            await self._load_in_turn(stored, replaces, retry)
        with self.loaded[stored.key].in_use():
            yield

    async def _load_in_turn(self, stored: StoredVersion, replaces: str | None, retry: bool) -> None:
        error, when = self._failures.get(stored.key, (None, 0.0))
        # Too little memory costs nothing to find out again, and may have passed.
        recent = time.monotonic() - when < RETRY_AFTER_FAILURE_S
        if error and recent and not (retry or isinstance(error, MemoryBudgetError)):
            raise copy.copy(error)
        async with self._one_load_at_a_time:
            if stored.key not in self.loaded:
                await self._load(stored, replaces)

    async def _load(self, stored: StoredVersion, replaces: str | None) -> None:
        name = stored.bundle.manifest.reference
        self._loading = stored.key
        try:
            await asyncio.to_thread(self._registry.fetch, stored.bundle)
            estimate = _estimate_bytes(stored.bundle)
            await self._make_room(name, estimate, replaces)
            self._loading_bytes = estimate
            opened = await asyncio.to_thread(self._open, stored.bundle, estimate)
        except Exception as cause:
            known = isinstance(cause, PolyvoteError)
            error = cause if isinstance(cause, PolyvoteError) else EngineError(repr(cause))
            if stored.key not in self._failures:
                logger.error("%s failed to load: %s", name, error, exc_info=not known)
            self._failures[stored.key] = copy.copy(error), time.monotonic()
            raise copy.copy(error) from cause
        finally:
            self._loading, self._loading_bytes = None, 0
        self._failures.pop(stored.key, None)
        self.loaded[stored.key] = LoadedVersion(
            *opened, self._decoders, self._explain, self._limits, self._monitor
        )
        selection = opened[0].selection
        logger.info("%s is loaded and runs with %s: %s", name, selection.plan, selection.reason)

    async def _explain(self, version: LoadedVersion, job: ExplainJob) -> None:
        """Run an explanation within the budget. Its members stay open if that unloads nothing."""

        def finish(_: object = None) -> None:
            self._explaining, self._explaining_bytes = None, 0
            self._one_explanation_at_a_time.release()

        working_bytes, open_bytes = version.ensemble.explainer.memory_needed()
        await self._one_explanation_at_a_time.acquire()
        try:
            spare = self._free_bytes() + sum(each.explainer_bytes for each in self._in_memory())
            keep_open = working_bytes + open_bytes <= spare
            if keep_open:
                version.explainer_bytes = open_bytes
            else:
                version.close_explainer()
            self._explaining = version
            # A version that is draining may be waiting for this very explanation.
            name = f"explaining {version.ensemble.manifest.reference}"
            await self._make_room(name, working_bytes, wait=False)
        except BaseException:
            finish()
            raise
        self._explaining_bytes = working_bytes
        work = functools.partial(job, keep_open=keep_open)
        running = asyncio.get_running_loop().run_in_executor(self._explain_thread, work)
        running.add_done_callback(finish)
        await asyncio.shield(running)  # the thread keeps its memory even if the client leaves

    def unload(self, key: str) -> None:
        """No new request gets the version. Its memory goes once those that have it are done."""
        if version := self.loaded.pop(key, None):
            logger.info("unloading %s", version.ensemble.manifest.reference)
            task = asyncio.create_task(version.drain_and_close())
            self._draining[task] = version
            task.add_done_callback(self._draining.pop)

    async def close(self) -> None:
        for key in list(self.loaded):
            self.unload(key)
        await asyncio.gather(*self._draining)
        self._decoders.shutdown(cancel_futures=True)
        self._explain_thread.shutdown(wait=False)

    def _open(self, bundle: Bundle, estimate: int) -> tuple[Ensemble, float, int]:
        """The warm ensemble, its milliseconds an image, and the memory that it takes."""
        before = psutil.Process().memory_info().rss
        ensemble = Ensemble(bundle, self._options, self._registry.home)
        ms_per_image = ensemble.warm_up()
        # Requests in flight move the reading too, so it is believed only within bounds.
        growth = psutil.Process().memory_info().rss - before
        return ensemble, ms_per_image, min(max(growth, estimate), 2 * estimate)

    def _in_memory(self) -> list[LoadedVersion]:
        return [*self.loaded.values(), *self._draining.values()]

    def _free_bytes(self) -> int:
        used = sum(each.footprint_bytes + each.explainer_bytes for each in self._in_memory())
        return self._budget_bytes - used - self._loading_bytes - self._explaining_bytes

    async def _make_room(
        self, name: str, needed: int, keep: str | None = None, *, wait: bool = True
    ) -> None:
        """Close explainers first, then evict idle versions, each the least recently used first.

        With `wait`, what will be free once the requests in progress end counts as room too.
        """
        while needed > (free := self._free_bytes()):
            explainers = [v for v in self._in_memory() if v.explainer_bytes]
            closable = [v for v in explainers if v is not self._explaining]
            idle = {key: v for key, v in self.loaded.items() if v.idle and key != keep}
            draining = {task: v for task, v in self._draining.items() if wait or v.idle}
            free += sum(v.explainer_bytes for v in (explainers if wait else closable))
            free += sum(v.footprint_bytes for v in (*idle.values(), *draining.values()))
            if needed > free:
                raise MemoryBudgetError(
                    f"{name} needs about {needed // MEBIBYTE} MB, but only "
                    f"{max(0, free) // MEBIBYTE} MB of the budget of "
                    f"{self._budget_bytes // MEBIBYTE} MB (--memory-budget-mb) can be freed"
                )
            if closable:
                min(closable, key=lambda version: version.last_used).close_explainer()
            elif explainers and wait:
                # The lock is fair, so this does not wait for explanations that come later.
                async with self._one_explanation_at_a_time:
                    explainers[0].close_explainer()
            elif draining:
                await asyncio.wait(draining, return_when=asyncio.FIRST_COMPLETED)
            else:
                self.unload(min(idle, key=lambda key: idle[key].last_used))


def _estimate_bytes(bundle: Bundle) -> int:
    """The weights in the engine's layout, and room to work in."""
    paths = [bundle.files[member.sha256] for member in bundle.manifest.members]
    return sum(int(1.2 * path.stat().st_size) + 4 * MEBIBYTE for path in paths if path.is_file())
