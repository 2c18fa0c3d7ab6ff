"""Runs the built images as a user would. `make check-images` calls it, and the test suite does not.

It needs Linux, since the containers share the host's network. With Buildah it needs root.
"""

import json
import os
import re
import shlex
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.models import RED, picture, write_colours
from tests.support.server import wait_for
from tests.support.services import free_ports, kill_family

BUILDER, HOME = os.environ["BUILDER"], "/var/lib/polyvote"
FLAGS = shlex.split(os.environ.get("RUN_FLAGS", ""))
DOCKERFILE = (Path(__file__).parents[1] / "Dockerfile").read_text()
HEALTH_CHECK = json.loads(re.search(r"^HEALTHCHECK .*\n\s+CMD (.+)", DOCKERFILE, re.M)[1])
TINY = "--architecture test_resnet --weights none --size 32 --members 2 --epochs 6 --batch-size 8"
LOAD_CUDA = """
import onnxruntime, pathlib
onnxruntime.preload_dlls()
print(pathlib.Path("/proc/self/maps").read_text())
"""


class Host(ExitStack):
    """One empty volume, one folder of images, and one port, for every container."""

    def __init__(self, folder):
        super().__init__()
        [self.port], self._folder = free_ports(1), folder
        self._data = write_colours(folder / "data", per_class=30)
        if BUILDER == "buildah":  # it has no volumes, which take their owner from the image
            self._volume = folder / "volume"
            self._volume.mkdir(0o700)
            os.chown(self._volume, 1000, 1000)
        else:
            self._volume = f"polyvote-check-{uuid.uuid4().hex}"
            self.callback(subprocess.run, [BUILDER, "volume", "rm", "--force", self._volume])

    def command(self, image, program, *arguments):
        options = ["--network", "host", "--env", f"POLYVOTE_PORT={self.port}"]
        options += ["--volume", f"{self._volume}:{HOME}", "--volume", f"{self._data}:/data:ro"]
        if BUILDER != "buildah":
            start = "run", "--rm", "--init", "--entrypoint", program
            return [BUILDER, *start, *FLAGS, *options, f"polyvote:{image}", *arguments]
        made = [BUILDER, "from", "--pull=never", *FLAGS, f"polyvote:{image}"]
        container = subprocess.check_output(made, text=True).strip()
        self.callback(subprocess.run, [BUILDER, "rm", container], capture_output=True)
        return [BUILDER, "run", *options, container, "--", program, *arguments]

    def run(self, *command):
        return subprocess.run(self.command(*command), capture_output=True, text=True, timeout=600)

    @contextmanager
    def serving(self, image, *flags):
        with (log := self._folder / "server.log").open("w") as file:
            server = subprocess.Popen(self.command(image, "polyvote", "serve", *flags), stderr=file)
        try:
            wait_for(lambda: '"ready"' in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield
            self._stop(server)
            assert (server.wait(30), "Traceback" in log.read_text()) == (0, False)
        finally:
            if server.poll() is None:
                kill_family(server)

    def _stop(self, server):
        if BUILDER == "buildah":  # which does not pass the signal on
            psutil.Process(server.pid).children(recursive=True)[-1].terminate()
        else:
            server.terminate()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("images")) as host:
        trained = host.run("cpu-train", "polyvote", "train", "/data", "--name", "x", *TINY.split())
        assert trained.returncode == 0, trained.stderr
        yield host


@pytest.mark.parametrize("image", ["cpu", "cpu-train", "gpu"])
def test_it_serves_as_its_own_user_passes_its_health_check_and_stops_cleanly(host, image):
    assert host.run(image, "id", "-u").stdout.strip() == "1000"
    assert host.run(image, *HEALTH_CHECK).returncode == 1
    with host.serving(image, "--device", "cpu"):
        assert host.run(image, *HEALTH_CHECK).returncode == 0
        key = re.search(r"POLYVOTE_API_KEY=(\w+)", host.run(image, "polyvote", "token").stdout)[1]
        with httpx.Client(base_url=f"http://127.0.0.1:{host.port}", trust_env=False) as client:
            assert client.post("/predict", content=picture(RED)).status_code == 401
            headers = {"Authorization": f"Bearer {key}"}
            reply = client.post("/predict", content=picture(RED), headers=headers).json()
        assert reply["predictions"][0]["label"] == "red"


def test_the_trimmed_openvino_still_works(host):
    assert re.search(r"openvino +cpu +.*int8", host.run("cpu", "polyvote", "doctor").stdout)


def test_the_gpu_image_loads_cuda_and_refuses_to_serve_without_a_card(host):
    loaded = host.run("gpu", "python", "-c", LOAD_CUDA).stdout
    assert [name for name in ("libcudart", "libcublas", "libcudnn") if name not in loaded] == []
    refusal = host.run("gpu", "polyvote", "serve")
    assert (refusal.returncode > 0, "no NVIDIA GPU was found" in refusal.stderr) == (True, True)
