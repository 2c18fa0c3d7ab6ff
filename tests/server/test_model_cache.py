"""What stays in memory. These run the service in this process, to change its clock and engines."""

import asyncio
import threading

import pytest

from polyvote.app.server import version_router
from polyvote.app.server.service import Service
from polyvote.app.settings import MEBIBYTE, Limits, Monitoring
from polyvote.common.errors import EngineError, LoadError
from polyvote.common.options import PredictOptions
from polyvote.common.records import Reference
from polyvote.engines import REFERENCE
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.inference import activation_maps
from polyvote.inference.batcher import ImageFile
from tests.support.models import RED, colour_bundle, picture

LIVE = Reference("colours")


@pytest.fixture
def service(registry, tmp_path):
    for gain in (1, 2):
        registry.add_version(colour_bundle(tmp_path, gains=[gain]))
    return Service(registry, None, REFERENCE_OPTIONS, Limits(), Monitoring())


def loaded(service):
    return sorted(each.ensemble.manifest.version for each in service.model_cache.loaded.values())


def test_a_superseded_version_goes_once_nobody_asks_for_it_by_number(service, monkeypatch):
    async def run():
        for reference in (LIVE, Reference("colours", 1)):
            await service.versions.load(reference)
        await service.versions.move_alias(LIVE, 2)
        await service.versions.refresh()
        assert loaded(service) == [1, 2]
        monkeypatch.setattr(version_router, "LINGER_S", 0)
        await service.versions.refresh()
        assert loaded(service) == [2]
        await service.model_cache.close()

    asyncio.run(run())


def test_a_load_that_finds_no_memory_leaves_the_old_version_serving(service, monkeypatch):
    def full(*_):
        raise LoadError("the members do not fit")

    async def run():
        await service.versions.load(LIVE)
        monkeypatch.setattr(REFERENCE, "create_session", full)
        with pytest.raises(EngineError, match="do not fit"):
            await service.versions.move_alias(LIVE, 2)
        async with service.versions.using(LIVE) as version:
            assert version.ensemble.manifest.version == 1
        await service.model_cache.close()

    asyncio.run(run())


@pytest.fixture
def opened(monkeypatch):
    """The names of the members that were opened for an explanation."""
    names, real = [], activation_maps._open
    monkeypatch.setattr(
        activation_maps,
        "_open",
        lambda member, path: names.append(member.name) or real(member, path),
    )
    return names


def service_with(registry, budget_mb):
    return Service(
        registry, None, REFERENCE_OPTIONS, Limits(memory_budget_mb=budget_mb), Monitoring()
    )


async def load_exactly(service, version, footprint_mb):
    """A footprint is measured, so it varies from run to run."""
    await service.versions.load(reference := Reference("colours", version))
    async with service.versions.using(reference) as loaded_version:
        loaded_version.footprint_bytes = footprint_mb * MEBIBYTE


async def explain(service):
    async with service.versions.using(Reference("colours", 1)) as version:
        reply = await version.predict([ImageFile("a", picture(RED))], PredictOptions(explain=True))
    assert reply.predictions[0].explanation.map


# A tiny member is reckoned at just over 4 MB to load, 4 to explain, and 2 to keep open for that.
@pytest.mark.parametrize(("budget_mb", "times"), [(11, 1), (9, 3)])
def test_members_stay_open_between_explanations_if_the_budget_has_room(
    service, opened, budget_mb, times
):
    async def run():
        limited = service_with(service.registry, budget_mb)
        await load_exactly(limited, 1, 4)
        for _ in range(3):
            await explain(limited)
        await limited.model_cache.close()

    asyncio.run(run())
    assert opened == ["g1"] * times


def test_open_explainers_count_in_the_budget_and_go_before_any_version(service, opened, tmp_path):
    service.registry.add_version(colour_bundle(tmp_path, gains=[3, 4]))

    async def run():
        limited = service_with(service.registry, 13)
        await load_exactly(limited, 1, 4)
        await explain(limited)
        await load_exactly(limited, 3, 1)  # 8 MB fit beside the version, but not its explainer
        assert loaded(limited) == [1, 3]
        await explain(limited)
        await limited.model_cache.close()

    asyncio.run(run())
    assert opened == ["g1"] * 2


def test_a_load_waits_for_the_room_that_an_explanation_would_keep(service, tmp_path, monkeypatch):
    service.registry.add_version(colour_bundle(tmp_path, gains=[3, 4]))
    started, proceed, real = threading.Event(), threading.Event(), activation_maps._open

    def open_slowly(*arguments):
        started.set()
        proceed.wait(20)
        return real(*arguments)

    async def run():
        limited = service_with(service.registry, 17)
        await load_exactly(limited, 1, 4)
        explaining = asyncio.create_task(explain(limited))
        await asyncio.to_thread(started.wait, 20)
        loading = asyncio.create_task(load_exactly(limited, 3, 8))
        await asyncio.wait([loading], timeout=0.3)
        assert not loading.done()
        proceed.set()
        await asyncio.gather(explaining, loading)
        assert loaded(limited) == [1, 3]
        await limited.model_cache.close()

    monkeypatch.setattr(activation_maps, "_open", open_slowly)
    asyncio.run(run())
