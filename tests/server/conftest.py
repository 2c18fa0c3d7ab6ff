import pytest

from polyvote.registry import Registry
from tests.support.models import colour_bundle, slow_bundle
from tests.support.server import serving


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Shared, so a test that changes the registry does so under a name of its own."""
    folder = tmp_path_factory.mktemp("served")
    registry = Registry(folder / "home")
    registry.add_version(colour_bundle(folder))
    registry.add_version(colour_bundle(folder, gains=[3]))
    registry.add_version(slow_bundle(folder))
    limits = "--max-body-mb", 2, "--max-model-mb", 1, "--max-files", 200, "--max-pixels", 10**6
    with serving(registry.home, "--ensemble", "colours", *limits) as running:
        running.registry = registry
        yield running
