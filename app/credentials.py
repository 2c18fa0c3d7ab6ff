"""The two tokens and the API key: given by the user, or generated once and kept in the home."""

import ipaddress
import logging
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

from polyvote.app.settings import ServerSettings
from polyvote.common.errors import StorageError
from polyvote.common.files import atomic_write

logger = logging.getLogger(__name__)

Role = Literal["admin", "feedback", "api_key"]


@dataclass(frozen=True)
class Credentials:
    admin_token: str
    feedback_token: str
    api_key: str | None
    local_only: bool
    """Nothing but its address guards the server, so it answers this machine's names only."""


def credentials_for(settings: ServerSettings, home: Path) -> Credentials:
    api_key = settings.api_key or None
    if not (api_key or settings.public or is_loopback(settings.host)):
        api_key = generated_secret(home, "api_key")
    return Credentials(
        settings.admin_token or _token(home, "admin_token", "every change"),
        settings.feedback_token or _token(home, "feedback_token", "a colleague's feedback"),
        api_key,
        local_only=not (api_key or settings.public),
    )


def _token(home: Path, name: str, guarded: str) -> str:
    try:
        return generated_secret(home, name)
    except StorageError as error:
        logger.warning("%s will be refused, since there is %s", guarded, error)
        return _new_secret()


def generated_secret(home: Path, name: str) -> str:
    """One that exists is only read, so the home may be read-only."""
    path = home / "credentials" / name
    try:
        if not _stored(path):
            # Locked, so that a server and `polyvote token` starting together agree on one secret.
            with FileLock(home / "credentials.lock"):
                if not _stored(path):
                    with atomic_write(path) as file:
                        file.write(_new_secret().encode())
        return _stored(path)
    except OSError as error:
        raise StorageError(
            f"no POLYVOTE_{name.upper()}, and none can be kept in {home} ({error.strerror}); "
            "set that variable"
        ) from error


def _stored(path: Path) -> str:
    return path.read_text().strip() if path.is_file() else ""


def _new_secret() -> str:
    return secrets.token_hex(24)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
