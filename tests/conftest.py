import json
import os
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from app.cli import main
from polyvote.engines.gpu.cards import gpu_names
from registry import Registry

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The developer's own settings must not reach the tests.
for name in [name for name in os.environ if name.startswith("POLYVOTE_")]:
    del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_names():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("POLYVOTE_HOME", str(folder))
    return folder


@pytest.fixture
def registry(home):
    return Registry(home)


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
