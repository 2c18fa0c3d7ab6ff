"""Tells requests from this machine's own user from those that only arrive over loopback.

A web page reaches loopback through the user's browser, and anyone does through a reverse proxy.
"""

import re
from collections.abc import Iterator

from starlette.datastructures import Headers

from polyvote.app.credentials import is_loopback

_NAMING = ("host", "origin", "x-forwarded-host", "x-forwarded-for", "x-real-ip")
_FORWARDED = re.compile(r'(?:^|[;,])\s*(?:host|for)="?([^";,]*)', re.IGNORECASE)
_ADDRESS = re.compile(r"(?:https?://)?(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")


def foreign_name(headers: Headers) -> str | None:
    """The first header that names another machine, with that name."""
    for header, address in _addresses(headers):
        parts = _ADDRESS.fullmatch(address.lower())
        host = parts["ipv6"] or parts["name"] if parts else address
        if not (is_loopback(host) or host.endswith(".localhost")):
            return f"{header}: {address[:80]}"
    return None


def _addresses(headers: Headers) -> Iterator[tuple[str, str]]:
    for header, value in headers.items():
        if header in _NAMING:
            yield from ((header, each.strip()) for each in value.split(","))
        elif header == "forwarded":
            yield from ((header, each.strip()) for each in _FORWARDED.findall(value))
