"""Closes connections that send no request, so that they cannot use up the process's files.

uvicorn times only the silence after a reply, and any byte ends that.
"""

import asyncio
import sys

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_S = 10
_MOST_FILES = 10_240  # macOS allows no more


def http_protocol() -> type[asyncio.Protocol]:
    """For one server. Connections with no request in progress may hold half of its files."""
    most_waiting = _raise_file_limit() // 2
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
        if len(waiting) > most_waiting:
            close(next(iter(waiting)))

    class Protocol(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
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


def _raise_file_limit() -> int:
    """Returns how many files the process may open. The usual default is only 1,024."""
    if sys.platform == "win32":
        return _MOST_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < (wanted := min(hard, _MOST_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
    return max(soft, wanted)
