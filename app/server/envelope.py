"""Around every request: its id, its error reply, its line in the log and its count."""

import asyncio
import contextlib
import logging
import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polyvote.app.server.errors import as_refusal, error_response
from polyvote.app.server.logs import request_id
from polyvote.app.server.monitoring import Monitor
from polyvote.common.machine import Stopwatch

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_UNLOGGED_PATHS = ("/health", "/ready", "/metrics", "/v2/health/live", "/v2/health/ready")
_LINGER_S = 2


class Envelope:
    def __init__(self, app: ASGIApp, monitor: Monitor, sends_id: bool) -> None:
        """Ray's proxy gives a request its id, and puts that in the reply itself."""
        self._app, self._monitor, self._sends_id = app, monitor, sends_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        stopwatch, exchange = Stopwatch(), _Exchange(scope, receive, send, self._sends_id)
        request_id.set(exchange.id)
        code = None
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            if exchange.status:
                raise
            code = await exchange.refuse(error)
            self._monitor.refusals.labels(code).inc()

        route = getattr(scope.get("route"), "path", "other")
        self._monitor.requests.labels(route, exchange.status).inc()
        if code or scope["path"] not in _UNLOGGED_PATHS:
            fields = {"method": scope["method"], "path": scope["path"], "status": exchange.status}
            fields |= {"error": code, "ms": round(stopwatch.ms, 1)}
            logger.info("request", extra={"fields": fields})
        return None


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, sends_id: bool) -> None:
        self._receive, self._send, self._path = receive, send, scope["path"]
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        self.id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        self._id_header = [(b"x-request-id", self.id.encode())] if sends_id else []
        self.status = 0
        self._closes = headers.get("connection", "").lower() == "close"
        self._body_unread = True

    async def receive(self) -> Message:
        message = await self._receive()
        self._body_unread = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self._id_header]
        await self._send(message)

    async def refuse(self, error: Exception) -> str:
        """Send the error's reply, and return its code."""
        refusal = as_refusal(error)
        response = error_response(refusal, self._path)
        start = {"status": response.status_code, "headers": response.raw_headers}
        await self.send({"type": "http.response.start", **start})
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        # Closing on a caller who is still sending would give it a reset in place of the reply.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while self._closes and self._body_unread:
                    await self.receive()
        await self.send({"type": "http.response.body"})
        return refusal.code
