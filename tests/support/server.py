"""A real `polyvote serve` in a process of its own, on a free loopback port."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from polyvote.common.files import PARTIAL_SUFFIX
from polyvote.registry import Registry, Sharing

POLYVOTE = (sys.executable, "-m", "polyvote")
ADMIN = {"Authorization": "Bearer secret"}
# Naming the float32 reference saves the trial of engines, and makes answers exact.
REFERENCE = ("--engine", "onnxruntime", "--device", "cpu", "--precision", "fp32")


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def open_registry(home):
    """As a command would, so it is shared if the environment says so."""
    urls = (os.environ.get(f"POLYVOTE_{name}_URL") for name in ("DATABASE", "STORE"))
    return Registry(home, Sharing(*urls))


def stored_files(home):
    """In the remote store, if the environment names one."""
    if url := os.environ.get("POLYVOTE_STORE_URL"):
        store, root = fsspec.url_to_fs(url, use_listings_cache=False)
        names = (Path(path).name for path in store.find(root))
        return sorted(name for name in names if not name.startswith("claim"))
    return sorted(path.name for path in (home / "store").glob("*"))


def partial_files(home):
    return list(home.rglob(f"*{PARTIAL_SUFFIX}"))


def with_own_mounts(script):
    """A command whose mounts no other process sees. Unlike permissions, they bind root too."""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("this system allows no user namespaces")
    return [*command, script, "sh"]


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        wait_for(lambda: self._logged("ready"))
        self.url = self._logged("listening on")["url"].replace("0.0.0.0", "127.0.0.1")
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def _logged(self, start):
        assert self.process.poll() is None, self._log_path.read_text()
        return next((entry for entry in self.log() if entry["message"].startswith(start)), None)

    def log(self):
        whole_lines = self._log_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines if line.startswith("{")]

    def predict(self, *images, headers=None, **query):
        files = [("files", (f"{index}.png", image)) for index, image in enumerate(images)]
        return self.http.post("/predict", files=files, params=query, headers=headers)

    def admin(self, method, path, **arguments):
        return self.http.request(method, path, headers=ADMIN, **arguments)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(
            s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        )

    def states(self, name):
        versions = self.http.get(f"/ensembles/{name}").json()["versions"]
        return [version["load"]["state"] for version in versions]

    def resident_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20


@contextlib.contextmanager
def serving(home, *flags, engine=REFERENCE, token="secret", wrapper=()):
    command = [
        *wrapper,
        *POLYVOTE,
        "serve",
        "--home",
        home,
        "--port",
        "0",
        *engine,
        *map(str, flags),
    ]
    environment = os.environ | {"POLYVOTE_ADMIN_TOKEN": token}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=environment)
        try:
            server = Server(process, Path(log.name))
            with contextlib.closing(server.http):
                yield server
        finally:
            process.kill()
            process.wait()
