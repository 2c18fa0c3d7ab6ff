"""Real PostgreSQL, S3 and Ray on loopback, each in a folder of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg
import s3fs

from polyvote.common.cluster import private_environment
from tests.support.server import wait_for

POSTGRES = shutil.which("postgres") or max(
    map(str, Path("/usr/lib/postgresql").glob("*/bin/postgres")), default=None
)
WEED = shutil.which("weed")
KEYS = {"AWS_ACCESS_KEY_ID": "polyvote", "AWS_SECRET_ACCESS_KEY": "secret"}
_ROOT = Path(__file__).parents[2]
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def kill_family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


@contextlib.contextmanager
def _running(command, **how):
    with psutil.Popen(list(map(str, command)), **_QUIET | how) as process:
        try:
            yield process
        finally:
            kill_family(process)


def _works(process, attempt, *errors):
    assert process.poll() is None, f"{process.args[0]} ended"
    with contextlib.suppress(*errors):
        attempt()
        return True
    return False


class Postgres:
    def __init__(self, port):
        self._url = f"postgresql://polyvote:hush@127.0.0.1:{port}"

    def execute(self, statement, database="postgres"):
        with psycopg.connect(f"{self._url}/{database}", autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        self.execute(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
        return f"{self._url}/{name}"


@contextlib.contextmanager
def postgres():
    # It refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        [port], how = free_ports(1), {"user": user, "cwd": folder}
        initdb = [Path(POSTGRES).resolve().with_name("initdb"), "-U", "polyvote", "-A", "trust"]
        subprocess.run([*initdb, "--no-sync", "-E", "UTF8", "data"], check=True, **_QUIET, **how)
        command = [POSTGRES, "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with _running(command, **how) as process:
            server = Postgres(port)
            wait_for(lambda: _works(process, lambda: server.execute("SELECT 1"), psycopg.Error))
            yield server


class S3:
    def __init__(self, port):
        endpoint = f"http://127.0.0.1:{port}"
        self.environment = KEYS | {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        key, secret = KEYS.values()
        self.files = s3fs.S3FileSystem(
            key=key, secret=secret, endpoint_url=endpoint, use_listings_cache=False
        )

    def new_store(self):
        return f"s3://polyvote/{uuid.uuid4().hex}"


@contextlib.contextmanager
def s3():
    parts = [
        f"{p}.port{kind}" for p in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        command = [WEED, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
        command += [
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=512",
        ]
        command += ["-master.raftHashicorp", "-master.electionTimeout=500ms", "-volume.max=20"]
        command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
        command += [f"-{part}={port}" for part, port in ports.items()]
        with _running(command, env=os.environ | KEYS, cwd=folder) as process:
            wait_for(lambda: _listens(process, ports["s3.port"]))
            server = S3(ports["s3.port"])
            server.files.mkdir("polyvote")
            wait_for(
                lambda: _works(process, lambda: server.files.pipe("polyvote/up", b"1"), OSError)
            )
            yield server


def _listens(process, port):
    return _works(process, lambda: socket.create_connection(("127.0.0.1", port)).close(), OSError)


class Cluster:
    """Nodes share no home, no temporary files and no working folder with each other or with us."""

    def __init__(self, folder, starter, environment):
        self._folder, self._starter, self.nodes = folder, starter, []
        self.environment = {key: value for key, value in environment.items() if key != "HOME"}
        """What a command needs to join it."""

    def add_node(self, cores=1, pinned_to=None):
        (own := self._folder / f"node{len(self.nodes)}").mkdir()
        wish = {"folder": str(own), "cores": cores, "pinned_to": pinned_to}
        print(json.dumps(wish), file=self._starter.stdin, flush=True)
        line = self._starter.stdout.readline()
        assert line, (self._folder / "log").read_text()
        self.address, raylet = json.loads(line)
        self.nodes.append(psutil.Process(raylet))

    def processes(self, title, nodes=None):
        """Ray names each worker's process after what it is doing."""
        found = []
        for node in nodes or self.nodes:
            with contextlib.suppress(psutil.Error):
                for process in node.children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        found += [process] * " ".join(process.cmdline()).startswith(title)
        return found


@contextlib.contextmanager
def ray_cluster(environment=()):
    # Not under pytest's folder: a socket's path may be only 107 bytes long.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        private = private_environment((folder := Path(name)) / "head")
        command = [sys.executable, "-m", "tests.support.ray_nodes"]
        how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": _ROOT}
        how["env"] = (
            os.environ | dict(environment) | private | {"HF_HUB_OFFLINE": "1", "RAY_TMPDIR": name}
        )
        with (folder / "log").open("w") as log, _running(command, stderr=log, **how) as starter:
            yield Cluster(folder, starter, private)
