"""Runs the application under uvicorn until it is told to stop."""

import logging
import signal
import socket

import uvicorn

from polyvote.app.credentials import credentials_for
from polyvote.app.server.connections import http_protocol
from polyvote.app.server.factory import create_app
from polyvote.app.server.logs import configure_logging
from polyvote.app.server.service import Service
from polyvote.app.settings import Limits, ServerSettings
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference
from polyvote.engines import REFERENCE
from polyvote.engines.diagnosis import require_device
from polyvote.registry import Registry

logger = logging.getLogger(__name__)

# Longer than proxies and clients keep an idle connection, so that they close it first.
KEEP_ALIVE_S = 75


def run_server(
    registry: Registry, settings: ServerSettings, options: EngineOptions, limits: Limits
) -> None:
    configure_logging()
    REFERENCE.precisions()
    if options.device == "cuda":
        require_device("cuda")
    default = Reference.parse(settings.ensemble) if settings.ensemble else None
    failures: list[Exception] = []

    def give_up(error: Exception) -> None:
        failures.append(error)
        server.should_exit = True

    service = Service(registry, default, options, limits)
    config = uvicorn.Config(
        create_app(service, credentials_for(settings, registry.home), give_up),
        log_config=None,
        access_log=False,
        server_header=False,
        http=http_protocol(),
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=int(limits.timeout_s) + 1,
    )
    server = uvicorn.Server(config)
    # uvicorn drains on SIGTERM and then raises it again, which would make a clean stop look failed.
    signal.signal(signal.SIGTERM, server.handle_exit)
    listener = open_port(settings.host, settings.port, config.backlog)
    announce(settings.host, listener.getsockname()[1])
    server.run([listener])
    if failures:
        raise failures[0]


def open_port(host: str, port: int, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=backlog)


def announce(host: str, port: int) -> None:
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("listening on %s", url, extra={"fields": {"url": url}})
