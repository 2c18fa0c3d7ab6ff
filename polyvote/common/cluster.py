"""Connects to a Ray cluster and divides it up. Ray itself is imported only on connecting."""

import importlib.util
import logging
import math
import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from polyvote.common.errors import ClusterError, PolyvoteError
from polyvote.common.machine import usable_cores
from polyvote.common.options import Device

LOCAL = "local"
_CLIENT_SCHEME = "ray://"
_CONNECT_TIMEOUT_S = 10
# Or a proxy sends all that it gets to the replicas on its own machine, until they overflow.
_FOR_WORKERS = {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}


@contextmanager
def connected(address: str, home: Path, *, logs: bool = False) -> Iterator[None]:
    """Inside, Ray's failures become Polyvote's. `logs` copies the workers' output to ours."""
    if not importlib.util.find_spec("ray"):
        raise ClusterError("--ray needs Ray; install Polyvote with the `ray` extra")
    options: dict[str, Any] = {"log_to_driver": logs, "logging_level": logging.ERROR}
    own_home, for_workers = str(Path.home()), dict(_FOR_WORKERS)
    if address == LOCAL:
        os.environ.update(private_environment(home / "ray"))
        options |= {"num_cpus": usable_cores(), "include_dashboard": False}
        for_workers["HOME"] = own_home
    elif address != "auto":
        _require_listener(address)
    # Ray would fold the replicas' request lines into one, and colour them even in a file.
    os.environ.update({"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"} | os.environ)
    import ray  # only now, since it reads its settings as it is imported

    # Ray prints its notices, such as of a lost machine, where our results go.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(address, runtime_env={"env_vars": for_workers}, **options)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise ClusterError(f"cannot use the Ray cluster at {address}: {error}") from error
        finally:
            os.environ["HOME"] = own_home
        try:
            yield
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            if isinstance(cause, PolyvoteError):
                raise cause from None
            raise ClusterError(f"the Ray cluster failed: {error}") from error


def private_environment(folder: Path) -> dict[str, str]:
    """Under which Ray starts a cluster that no other machine or user can use, and calls nobody."""
    # Without this file in its HOME, Ray asks three clouds' metadata services where it is running,
    # even with its usage statistics off.
    folder.mkdir(exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, it means loopback only
        "RAY_worker_niceness": "0",  # at Ray's 15, any busy program starves the workers
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _require_listener(address: str) -> None:
    """Ray itself retries a mistyped address for many minutes."""
    try:
        parts = urlsplit(f"//{address.removeprefix(_CLIENT_SCHEME)}")
        if not (parts.hostname and parts.port):
            raise ValueError("write HOST:PORT, ray://HOST:PORT, auto or local")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        raise ClusterError(f"cannot reach a Ray cluster at {address}: {error}") from error


@dataclass(frozen=True)
class WorkerResources:
    device: Literal["cpu", "cuda"]
    cores: int
    capacity: int
    """How many such workers the cluster holds now."""
    workers_per_node: int
    """How many of those wanted are on one machine, if they are spread evenly."""

    @property
    def request(self) -> dict[str, int]:
        return {"num_cpus": self.cores, "num_gpus": int(self.device == "cuda")}


def resources_per_worker(
    device: Device, wanted: int, *, cores: int | None = None, min_memory_bytes: int = 1
) -> WorkerResources:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return resources_on_nodes(nodes, device, wanted, cores, min_memory_bytes)


def resources_on_nodes(
    nodes: Sequence[Mapping[str, float]],
    device: Device,
    wanted: int,
    cores: int | None = None,
    min_memory_bytes: int = 1,
) -> WorkerResources:
    """A GPU each where there are any, and the most cores at which all `wanted` run at once."""
    nodes = [node for node in nodes if node.get("CPU", 0) >= (cores or 1)]
    if not nodes:
        raise ClusterError(f"no machine of the Ray cluster offers {cores or 1} core(s)")
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1 and device != "cpu"]
    if device == "cuda" and not with_gpus:
        raise ClusterError("the Ray cluster has no GPU")
    nodes = with_gpus or nodes

    def capacity(each: int) -> int:
        return sum(
            int(min(node["CPU"] // each, node["GPU"] if with_gpus else math.inf)) for node in nodes
        )

    if not cores:
        max_cores = int(max(node["CPU"] for node in nodes))
        # Ray limits only by cores here, so a worker takes enough of them to have its memory too.
        min_cores = max(
            min_memory_bytes * node["CPU"] / node.get("memory", math.inf) for node in nodes
        )
        min_cores = 1 if with_gpus else min(max_cores, max(1, round(min_cores)))
        aim = min(wanted, capacity(min_cores))
        cores = max(each for each in range(min_cores, max_cores + 1) if capacity(each) >= aim)
    workers_per_node = math.ceil(min(wanted, capacity(cores)) / len(nodes))
    return WorkerResources("cuda" if with_gpus else "cpu", cores, capacity(cores), workers_per_node)
