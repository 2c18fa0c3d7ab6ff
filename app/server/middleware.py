"""The ASGI middleware, from the outermost in: logging, authentication, limits, and the root path.

All act before a route reads the body.
"""

import asyncio
import contextlib
import logging
import re
import secrets
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polyvote.app.credentials import Credentials, Role, is_loopback
from polyvote.app.server.errors import ApiError, as_api_error, error_response, overloaded, too_large
from polyvote.app.server.monitoring import Monitor, request_id
from polyvote.app.server.routes import console
from polyvote.app.settings import MEBIBYTE, Limits
from polyvote.common.machine import Stopwatch

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_DRAIN_BODY_S = 2
DOCS_ASSETS = "/docs/assets"
# These say nothing about any ensemble, and a browser or a probe sends no credentials.
_PROBE_PATHS = ("/health", "/ready", "/v2/health/live", "/v2/health/ready")
_UNLOGGED_PATHS = ("/metrics", *_PROBE_PATHS)
_OPEN_PATHS = ("/", "/docs", "/openapi.json", *_PROBE_PATHS)
_PREDICT_PATHS = re.compile(r"/predict|/v2/models/[^/]+(/versions/[^/]+)?/infer")
# Matched at the start only, so that no other spelling of the rest gets past.
_FEEDBACK_PATH = re.compile(r"/ensembles/[^/]+/feedback")
_REVIEW_PATH = re.compile(r"/ensembles/[^/]+/review")
_CREDENTIAL_NAMES = {"admin": "admin token", "feedback": "feedback token", "api_key": "API key"}
# A stalled upload would otherwise hold its memory, and its version, until the deadline.
_STALL_S = 30
_HOST_HEADERS = ("host", "origin", "x-forwarded-host", "x-forwarded-for", "x-real-ip")
_FORWARDED = re.compile(r'(?:^|[;,])\s*(?:host|for)="?([^";,]*)', re.IGNORECASE)
_ADDRESS = re.compile(r"(?:https?://)?(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")


class RequestLogMiddleware:
    """Gives each request an id, turns any error into a reply, and logs and counts the result."""

    def __init__(self, app: ASGIApp, monitor: Monitor, sends_id: bool) -> None:
        """Ray's proxy gives a request its id, and puts that in the reply itself."""
        self._app, self._monitor, self._sends_id = app, monitor, sends_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        stopwatch, channel = Stopwatch(), _Channel(scope, receive, send, self._sends_id)
        request_id.set(channel.id)
        code, path = None, scope["path"]
        try:
            await self._app(scope, channel.receive, channel.send)
        except Exception as error:
            if channel.status:
                raise
            code = await channel.send_error(error)
            self._monitor.refusals.labels(code).inc()

        route = getattr(scope.get("route"), "path", "other")
        self._monitor.series(self._monitor.requests, route, channel.status).inc()
        if code or path not in _UNLOGGED_PATHS:
            fields = {"method": scope["method"], "path": path, "status": channel.status}
            fields |= {"error": code, "ms": round(stopwatch.ms, 1)}
            logger.info("request", extra={"fields": fields})
        return None


class _Channel:
    """Wraps `receive` and `send`, to add the request's id and to note the reply's status."""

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

    async def send_error(self, error: Exception) -> str:
        """Send the error's reply, and return its code."""
        api_error = as_api_error(error)
        response = error_response(api_error, self._path)
        start = {"status": response.status_code, "headers": response.raw_headers}
        await self.send({"type": "http.response.start", **start})
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        # Closing on a client that is still sending would give it a reset in place of the reply.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_BODY_S):
                while self._closes and self._body_unread:
                    await self.receive()
        await self.send({"type": "http.response.body"})
        return api_error.code


def is_open(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (
        path in _OPEN_PATHS or path.startswith((f"{DOCS_ASSETS}/", f"{console.ASSETS}/"))
    )


def needed_role(method: str, path: str) -> Role:
    """Each role may also do what the later ones may: admin, feedback, and then the API key."""
    reads = method in ("GET", "HEAD", "OPTIONS")
    if _FEEDBACK_PATH.match(path):
        return "feedback" if method == "POST" else "admin"
    if reads and _REVIEW_PATH.match(path):
        return "feedback"
    only_computes = _PREDICT_PATHS.fullmatch(path) or path in console.COMPUTING_PATHS
    return "api_key" if reads or only_computes else "admin"


class AuthMiddleware:
    """Changes and users' images need a token. The rest needs the API key, if there is one."""

    def __init__(self, app: ASGIApp, credentials: Credentials, origins: Collection[str]) -> None:
        """Pages of the `origins` count as local."""
        self._app, self._credentials, self._origins = app, credentials, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # A final slash is dropped, since few clients send their images again after a redirect.
            if _PREDICT_PATHS.fullmatch(bare := scope["path"].rstrip("/")):
                scope["path"] = bare
            scope["role"] = role = self._role(headers := Headers(scope=scope))
            if role != "admin":
                self._authorise(role, scope["method"], scope["path"], headers)
        await self._app(scope, receive, send)

    def _role(self, headers: Headers) -> Role | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        own, given = self._credentials, token.strip().encode("latin-1")
        roles: dict[Role, str | None] = {
            "admin": own.admin_token,
            "feedback": own.feedback_token,
            "api_key": own.api_key,
        }
        matches = (r for r, s in roles.items() if s and secrets.compare_digest(given, s.encode()))
        return next(matches, None)

    def _authorise(self, role: Role | None, method: str, path: str, headers: Headers) -> None:
        guarded = self._credentials.local_only and not role and path not in _PROBE_PATHS
        if guarded and (name := _foreign_host(headers, self._origins)):
            raise ApiError(
                403,
                "forbidden",
                f"a server with no API key answers local names only, not `{name}`; "
                "set POLYVOTE_API_KEY, or pass --public",
            )
        needed = needed_role(method, path)
        allowed = role == needed or (
            needed == "api_key" and (role or not self._credentials.api_key)
        )
        if not (allowed or is_open(method, path)):
            credential = _CREDENTIAL_NAMES[needed]
            advice = (
                f"send `Authorization: Bearer` with the {credential}; `polyvote token` prints it"
            )
            raise ApiError(401, "unauthorized", advice)


def _foreign_host(headers: Headers, origins: Collection[str]) -> str | None:
    """The first header that names another machine, with that name.

    Arriving over loopback does not make a request local: a web page gets there through the user's
    browser, and anyone does through a reverse proxy.
    """
    for header, address in _addresses(headers):
        if header == "origin" and address in origins:
            continue
        parts = _ADDRESS.fullmatch(address.lower())
        host = parts["ipv6"] or parts["name"] if parts else address
        if not (is_loopback(host) or host.endswith(".localhost")):
            return f"{header}: {address[:80]}"
    return None


def _addresses(headers: Headers) -> Iterator[tuple[str, str]]:
    for header, value in headers.items():
        if header in _HOST_HEADERS:
            yield from ((header, each.strip()) for each in value.split(","))
        elif header == "forwarded":
            yield from ((header, each.strip()) for each in _FORWARDED.findall(value))


class BodyLimitMiddleware:
    """Bounds each body, the bodies in memory together, and the time that an upload may stall."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app, self._limits = app, limits
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Images have the same limits on every route.
        path = scope["path"]
        if (
            _PREDICT_PATHS.fullmatch(path)
            or _FEEDBACK_PATH.match(path)
            or path == console.PICTURE_PATH
        ):
            path = "/predict"
        self._check_size(path, int(Headers(scope=scope).get("content-length", 0)))
        with self._metered(path, receive) as metered_receive:
            return await self._app(scope, metered_receive, send)

    def _check_size(self, path: str, size: int) -> None:
        limit_mb, setting = {
            "/predict": (self._limits.max_body_mb, " (--max-body-mb)"),
            "/members": (self._limits.max_model_mb, " (--max-model-mb)"),
            console.CSV_PATH: (console.MAX_CSV_BODY_MB, ""),
        }.get(path, (1, ""))
        if size > limit_mb * MEBIBYTE:
            raise too_large(f"the body is over the limit of {limit_mb} MB{setting}")

    @contextmanager
    def _metered(self, path: str, receive: Receive) -> Iterator[Receive]:
        """Count the bytes that really arrive: a body need not declare its length."""
        received, unfinished = 0, True
        in_memory = path in ("/predict", console.CSV_PATH)  # a model goes to disk

        async def metered_receive() -> Message:
            nonlocal received, unfinished
            try:
                async with asyncio.timeout(_STALL_S if unfinished else None):
                    message = await receive()
            except TimeoutError as error:
                raise ApiError(408, "stalled", f"no data came for {_STALL_S} s") from error
            unfinished = message.get("more_body", False)
            size = len(message.get("body", b""))
            received += size
            self._held_bytes += size * in_memory
            self._check_size(path, received)
            # A request that is alone is bounded by its own limit.
            budget = max(self._limits.max_uploads_mb * MEBIBYTE, received)
            if size and in_memory and self._held_bytes > budget:
                limit_mb = self._limits.max_uploads_mb
                raise overloaded(f"the server already holds {limit_mb} MB of images", 1)
            return message

        try:
            yield metered_receive
        finally:
            self._held_bytes -= received * in_memory


class RootPathMiddleware:
    """Puts back the prefix that a proxy took off, for the addresses that the routes write."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._root_path = app, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope.update(root_path=self._root_path, path=self._root_path + scope["path"])
        await self._app(scope, receive, send)
