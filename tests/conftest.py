import gc
import json
import os
import pkgutil
import sys
from dataclasses import dataclass

import coverage
import pytest
from hypothesis import settings

from polyvote.app.cli import main
from polyvote.engines.gpu.devices import visible_gpus
from polyvote.registry import Registry, Sharing
from tests.support import services

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The developer's own settings must not reach the tests.
for name in [name for name in os.environ if name.startswith("POLYVOTE_")]:
    del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("POLYVOTE_HOME", str(folder))
    return folder


@pytest.fixture(autouse=True, scope="session")
def quick_exports():
    """The exporter is millions of library calls, slowed by coverage and garbage collection."""
    if not (measuring := coverage.Coverage.current()) or "torch" not in sys.modules:
        yield
        return
    gc.freeze()
    gc.set_threshold(20_000)

    def untraced(function):
        def call(*arguments, **keywords):
            measuring.stop()
            try:
                return function(*arguments, **keywords)
            finally:
                measuring.start()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("torch.export.export", "torch.onnx.export", "onnxscript.optimizer.optimize"):
            patch.setattr(name, untraced(pkgutil.resolve_name(name)))
        yield


@pytest.fixture
def registry(home):
    return Registry(home)


@pytest.fixture(scope="session")
def postgres():
    if not services.POSTGRES:
        pytest.skip("PostgreSQL is not installed")
    with services.postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    if not services.WEED:
        pytest.skip("there is no S3 server: SeaweedFS's `weed` is not on the path")
    with services.s3() as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def sharing(postgres, s3, monkeypatch):
    """A new registry in PostgreSQL and S3, which commands then use too."""
    found = Sharing(postgres.new_database(), s3.new_store())
    monkeypatch.setenv("POLYVOTE_DATABASE_URL", found.database_url)
    monkeypatch.setenv("POLYVOTE_STORE_URL", found.store_url)
    yield found
    postgres.execute(f"DROP DATABASE {found.database_url.rpartition('/')[2]} WITH (FORCE)")


@dataclass
class Printed:
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a `polyvote` command, and checks that it succeeds or, if told so, fails."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["polyvote", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = Printed(*capsys.readouterr())
        assert bool(ended.value.code) == fails, printed
        return printed

    return run
