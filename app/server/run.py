"""Runs the application under uvicorn until it is told to stop."""

import asyncio
import logging
import signal
import socket
import sys
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from polyvote.app.credentials import credentials_for
from polyvote.app.server.application import create_app
from polyvote.app.server.monitoring import configure_logging
from polyvote.app.server.service import Service
from polyvote.app.settings import Limits, Monitoring, ServerSettings
from polyvote.common.errors import ConflictError
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference
from polyvote.engines import REFERENCE, check_engine_name
from polyvote.engines.validation import require_device
from polyvote.registry import Registry

logger = logging.getLogger(__name__)

# Longer than proxies and clients keep an idle connection, so that they close it first.
KEEP_ALIVE_S = 75
HEADER_TIMEOUT_S = 10
_MAX_OPEN_FILES = 10_240  # macOS allows no more


def run_server(
    registry: Registry,
    settings: ServerSettings,
    options: EngineOptions,
    limits: Limits,
    monitoring: Monitoring,
) -> None:
    configure_logging()
    REFERENCE.precisions()
    check_engine_name(options.engine)
    if options.device == "cuda":
        require_device("cuda")
    default = Reference.parse(settings.ensemble) if settings.ensemble else None
    failures: list[Exception] = []

    def give_up(error: Exception) -> None:
        failures.append(error)
        server.should_exit = True

    service = Service(registry, default, options, limits, monitoring)
    config = uvicorn.Config(
        create_app(service, settings, credentials_for(settings, registry.home), give_up),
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
    try:
        return socket.create_server((host, port), family=family, backlog=backlog)
    except OSError as error:
        advice = "choose another --port or --host"
        raise ConflictError(f"cannot listen on port {port}: {error.strerror}; {advice}") from error


def announce(host: str, port: int) -> None:
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("listening on %s", url, extra={"fields": {"url": url}})


def http_protocol() -> type[asyncio.Protocol]:
    """uvicorn's protocol, closing idle connections so that they cannot use up the open files.

    uvicorn itself times only the silence after a reply, and any byte ends that. Here, connections
    with no request in progress have a deadline, and together may hold half of the files.
    """
    max_waiting = _raise_file_limit() // 2
    waiting: dict[HttpToolsProtocol, asyncio.TimerHandle] = {}  # the longest wait first

    def stop_waiting(connection: HttpToolsProtocol) -> None:
        if timer := waiting.pop(connection, None):
            timer.cancel()

    def close(connection: HttpToolsProtocol) -> None:
        stop_waiting(connection)
        connection.transport.close()

    def wait(connection: HttpToolsProtocol, seconds: float) -> None:
        stop_waiting(connection)
        waiting[connection] = connection.loop.call_later(seconds, close, connection)
        if len(waiting) > max_waiting:
            close(next(iter(waiting)))

    class Protocol(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(cast(asyncio.Transport, _JoinedWrites(transport, self.loop)))
            wait(self, HEADER_TIMEOUT_S)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            if self in waiting:
                wait(self, HEADER_TIMEOUT_S)

        def on_headers_complete(self) -> None:
            stop_waiting(self)
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.cycle.response_complete and not self.transport.is_closing():
                wait(self, self.timeout_keep_alive)

        def connection_lost(self, exc: Exception | None) -> None:
            stop_waiting(self)
            super().connection_lost(exc)

    return Protocol


class _JoinedWrites:
    """A transport that sends a reply's head and body at once: each send is a costly system call."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._pending: list[bytes] = []
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        self._pending.append(data)
        if len(self._pending) > 1:
            self._flush()
        else:
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending and not self.is_closing():
            self._transport.writelines(pending)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _raise_file_limit() -> int:
    """Returns how many files the process may open. The usual default is only 1,024."""
    if sys.platform == "win32":
        return _MAX_OPEN_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < (wanted := min(hard, _MAX_OPEN_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
    return max(soft, wanted)
