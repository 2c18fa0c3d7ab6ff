"""What every request passes before its body is read: credentials, then limits on its size."""

import asyncio
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polyvote.app.credentials import Credentials
from polyvote.app.server.errors import RefusalError, overloaded, too_large
from polyvote.app.server.local import foreign_name
from polyvote.app.server.routes import console
from polyvote.app.settings import MEBIBYTE, Limits

DOCS_ASSETS = "/docs/assets"
# These say nothing about any ensemble, and a browser or a probe sends no credentials.
_PROBE_PATHS = ("/health", "/ready", "/v2/health/live", "/v2/health/ready")
_OPEN_PATHS = ("/", "/docs", "/openapi.json", *_PROBE_PATHS)
_PREDICTING = re.compile(r"/predict|/v2/models/[^/]+(/versions/[^/]+)?/infer")
# A stalled upload would otherwise hold its memory, and its version, until the deadline.
_STALL_S = 30


def is_open(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (
        path in _OPEN_PATHS or path.startswith((f"{DOCS_ASSETS}/", f"{console.ASSETS}/"))
    )


class Gate:
    def __init__(self, app: ASGIApp, credentials: Credentials, limits: Limits) -> None:
        self._app, self._credentials, self._limits = app, credentials, limits
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        path = scope["path"]
        if _PREDICTING.fullmatch(bare := path.rstrip("/")):
            # Both protocols' predictions have the same credentials and limits. A final slash is
            # dropped here, since few clients would send their images again after a redirect.
            path, scope["path"] = "/predict", bare
        self._authorise(scope["method"], path, headers)
        self._check_size(path, int(headers.get("content-length", 0)))
        with self._metered(path, receive) as metered_receive:
            return await self._app(scope, metered_receive, send)

    def _authorise(self, method: str, path: str, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")

        def presents(secret: str) -> bool:
            given = token.strip().encode("latin-1")
            return scheme.lower() == "bearer" and secrets.compare_digest(given, secret.encode())

        api_key = self._credentials.api_key
        if presents(self._credentials.admin_token):
            return
        guarded = self._credentials.local_only and path not in _PROBE_PATHS
        if guarded and (name := foreign_name(headers)):
            raise RefusalError(
                403,
                "forbidden",
                f"a server with no API key answers local names only, not `{name}`; "
                "set POLYVOTE_API_KEY, or pass --public",
            )
        if is_open(method, path):
            return
        changes = method not in ("GET", "HEAD", "OPTIONS") and path != "/predict"
        if changes or (api_key and not presents(api_key)):
            needed = "admin token" if changes else "API key"
            advice = f"send `Authorization: Bearer` with the {needed}; `polyvote token` prints it"
            raise RefusalError(401, "unauthorized", advice)

    def _check_size(self, path: str, size: int) -> None:
        limit_mb, setting = {
            "/predict": (self._limits.max_body_mb, " (--max-body-mb)"),
            "/members": (self._limits.max_model_mb, " (--max-model-mb)"),
        }.get(path, (1, ""))
        if size > limit_mb * MEBIBYTE:
            raise too_large(f"the body is over the limit of {limit_mb} MB{setting}")

    @contextmanager
    def _metered(self, path: str, receive: Receive) -> Iterator[Receive]:
        """Count the bytes that really arrive: a body need not declare its length."""
        received, unfinished = 0, True
        in_memory = path == "/predict"  # a model goes to disk

        async def metered_receive() -> Message:
            nonlocal received, unfinished
            try:
                async with asyncio.timeout(_STALL_S if unfinished else None):
                    message = await receive()
            except TimeoutError as error:
                raise RefusalError(408, "stalled", f"no data came for {_STALL_S} s") from error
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
