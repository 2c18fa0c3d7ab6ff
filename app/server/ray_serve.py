"""Runs the same application in the replicas of a Ray Serve deployment."""

import contextlib
import logging
import signal
import threading
import time
import uuid
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client

from polyvote.app.credentials import Credentials, is_loopback
from polyvote.app.server.application import create_app
from polyvote.app.server.monitoring import configure_logging
from polyvote.app.server.run import KEEP_ALIVE_S, announce, open_port
from polyvote.app.server.service import Service
from polyvote.app.settings import Home, Limits, Monitoring, ServerSettings
from polyvote.common.cluster import WorkerResources, resources_per_worker
from polyvote.common.errors import ClusterError
from polyvote.common.machine import limit_resources
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference

logger = logging.getLogger(__name__)

_NAME = "polyvote"
_REQUESTS_PER_REPLICA = 8  # that autoscaling aims at: enough to fill batches, and no long queue
_HEALTH_CHECK_S = _POLL_S = 2
_TRIES_TO_START = 3


class Replica:
    """Everything is built here, since no lock, thread or connection can be sent."""

    async def __init__(  # type: ignore[misc]
        self,
        home: Home,
        default: Reference | None,
        options: EngineOptions,
        limits: Limits,
        monitoring: Monitoring,
        settings: ServerSettings,
        credentials: Credentials,
        share: WorkerResources,
    ) -> None:
        configure_logging()
        limit_resources(share.cores, share.workers_per_node)
        name = serve.get_replica_context().replica_id.unique_id
        service = Service(home.registry(), default, options, limits, monitoring, replica=name)
        # Ray sends requests as soon as this returns.
        await service.get_ready()
        self._application = create_app(service, settings, credentials, logger.error)

    def reconfigure(self, owner: str) -> None:
        """Ray wants this beside a `user_config`, which here only says whose deployment it is."""

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._application


def run_replicas(
    home: Home,
    settings: ServerSettings,
    options: EngineOptions,
    limits: Limits,
    monitoring: Monitoring,
    credentials: Credentials,
    counts: range,
) -> None:
    """Deploy to the connected cluster, wait for a signal, and then take the deployment down."""
    default = Reference.parse(settings.ensemble) if settings.ensemble else None
    share = resources_per_worker(options.device, counts[-1], cores=options.cores)
    if counts[0] > share.capacity:
        raise ClusterError(f"the Ray cluster has room for {share.capacity} replica(s) of this size")
    us, chosen = uuid.uuid4().hex, _deployment_options(share, counts, limits)
    replicas = serve.deployment(name=_NAME, user_config=us, **chosen)(serve.ingress()(Replica))
    port = _start_proxies(settings)
    inherited = _owner() is not None
    try:
        try:
            serve.run(
                replicas.bind(
                    home, default, options, limits, monitoring, settings, credentials, share
                ),
                name=_NAME,
            )
        except RuntimeError as error:
            raise ClusterError(f"the replicas did not start: {error}") from error
        inherited, stop = False, threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        announce(settings.host, port)
        logger.info("ready, with %s replica(s) of %s core(s)", counts[0], share.cores)
        while not stop.wait(_POLL_S) and _owner() == us:
            pass
    finally:
        # Replicas that another command started, before this one or since, go on serving.
        if _owner() in (us, None) and not inherited:
            _take_down()
        else:
            logger.info("the deployment is another command's, and is left as it is")


def _owner() -> str | None:
    """Which command deployed last, if anything is deployed."""
    application = _get_global_client().get_serve_details()["applications"].get(_NAME)
    deployment = application and application["deployments"].get(_NAME)
    return str(deployment["deployment_config"]["user_config"]) if deployment else None


def _take_down() -> None:
    # Ray waits for a minute only, and a request may take longer.
    with contextlib.suppress(TimeoutError):
        serve.delete(_NAME)
    while (found := serve.status().applications.get(_NAME)) and found.status == "DELETING":
        time.sleep(_POLL_S)
    if not serve.status().applications:
        serve.shutdown()


def _deployment_options(share: WorkerResources, counts: range, limits: Limits) -> dict[str, Any]:
    scaling = {
        "min_replicas": counts[0],
        "max_replicas": counts[-1],
        "target_ongoing_requests": _REQUESTS_PER_REPLICA,
    }
    return ({"autoscaling_config": scaling} if len(counts) > 1 else {"num_replicas": counts[0]}) | {
        "ray_actor_options": share.request,
        # Ray's default of 5 would starve the batcher. This leaves refusing to the replica itself.
        "max_ongoing_requests": 2 * limits.max_queue,
        "max_queued_requests": limits.max_queue,
        "graceful_shutdown_timeout_s": limits.timeout_s + 1,
        "health_check_period_s": _HEALTH_CHECK_S,
        "max_constructor_retry_count": _TRIES_TO_START,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }


def _start_proxies(settings: ServerSettings) -> int:
    """Returns their port."""
    host, port = settings.host, settings.port or _free_port()
    serve.start(
        proxy_location="HeadOnly" if is_loopback(host) else "EveryNode",
        http_options=HTTPOptions(host=host, port=port, keep_alive_timeout_s=KEEP_ALIVE_S),
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    # Ray keeps the address that it has, and only warns. The need for an API key hangs on it.
    found = _get_global_client().http_config
    if found.host != host or settings.port not in (0, found.port):
        raise ClusterError(
            f"Ray Serve already listens on {found.host}:{found.port}; pass that --host and --port, "
            "or run `serve shutdown`"
        )
    return int(found.port)


def _free_port() -> int:
    with open_port("127.0.0.1", 0) as probe:
        return int(probe.getsockname()[1])
