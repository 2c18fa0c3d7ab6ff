"""What stays in memory. These run the service in this process, to change its clock and engines."""

import asyncio

import pytest

from polyvote.app.server import routing
from polyvote.app.server.service import Service
from polyvote.app.settings import Limits
from polyvote.common.errors import EngineError, LoadError
from polyvote.common.records import Reference
from polyvote.engines import REFERENCE
from polyvote.engines.choice import REFERENCE_OPTIONS
from tests.support.models import colour_bundle

LIVE = Reference("colours")


@pytest.fixture
def service(registry, tmp_path):
    for gain in (1, 2):
        registry.add_version(colour_bundle(tmp_path, gains=[gain]))
    return Service(registry, None, REFERENCE_OPTIONS, Limits())


def loaded(service):
    return sorted(each.ensemble.manifest.version for each in service.residents.loaded.values())


def test_a_superseded_version_goes_once_nobody_asks_for_it_by_number(service, monkeypatch):
    async def run():
        for reference in (LIVE, Reference("colours", 1)):
            await service.routing.load(reference)
        await service.routing.move_alias(LIVE, 2)
        await service.routing.refresh()
        assert loaded(service) == [1, 2]
        monkeypatch.setattr(routing, "LINGER_S", 0)
        await service.routing.refresh()
        assert loaded(service) == [2]
        await service.residents.close()

    asyncio.run(run())


def test_a_load_that_finds_no_memory_leaves_the_old_version_serving(service, monkeypatch):
    def full(*_):
        raise LoadError("the members do not fit")

    async def run():
        await service.routing.load(LIVE)
        monkeypatch.setattr(REFERENCE, "assemble", full)
        with pytest.raises(EngineError, match="do not fit"):
            await service.routing.move_alias(LIVE, 2)
        async with service.routing.using(LIVE) as version:
            assert version.ensemble.manifest.version == 1
        await service.residents.close()

    asyncio.run(run())
