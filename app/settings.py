"""Settings of the registry and the server. Each field is a flag and a `POLYVOTE_*` variable."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from polyvote.common.errors import InvalidInputError
from polyvote.common.options import MAX_PIXELS, setting

if TYPE_CHECKING:
    from polyvote.registry import Registry

MEBIBYTE = 1 << 20
RAY = "Run on this Ray cluster. `local` starts one here."


@dataclass(frozen=True)
class Home:
    home: Path | None = setting(
        None, "This machine's state.", show_default="the platform's folder for user data"
    )
    database_url: str | None = setting(
        None, "postgresql://..., for a shared registry.", show_default="SQLite in the home"
    )
    store_url: str | None = setting(
        None, "s3://... or another fsspec URL, for its files.", show_default="the home"
    )
    share_probes: bool = setting(False, "Let held-out images and feedback go to that store.")

    def folder(self) -> Path:
        from polyvote.common.files import find_home, make_home

        make_home(folder := find_home(self.home))
        return folder

    def registry(self) -> Registry:
        from polyvote.common.files import find_home
        from polyvote.registry import Registry, Sharing

        sharing = Sharing(self.database_url, self.store_url, self.share_probes)
        return Registry(find_home(self.home), sharing)


@dataclass(frozen=True)
class ServerSettings:
    ensemble: str | None = setting(None, "The default ensemble, loaded before the server is ready.")
    host: str = setting("127.0.0.1", "Any address but loopback turns the API key on.")
    port: int = setting(8000, "0 takes a free one.", min=0, max=65535)
    public: bool = setting(False, "Answer anyone without an API key, at any address or name.")
    api_key: str | None = setting(None, "Guards reads and predictions.")
    admin_token: str | None = setting(None, "Guards changes. Generated if left out.")
    feedback_token: str | None = setting(None, "For sending feedback. Generated if left out.")
    cors_origin: list[str] | None = setting(
        None, "A site whose pages may call the server, as https://app.example. Once for each."
    )
    root_path: str = setting("", "The prefix that a proxy takes off, as /polyvote.")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(/?[\w.~-]+(/[\w.~-]+)*)?/?", self.root_path):
            raise InvalidInputError("--root-path is a path such as /polyvote")
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z+.-]*://[^/\s*]+", origin):
                raise InvalidInputError(
                    f"--cors-origin is one site, as https://app.example, not {origin[:80]!r}"
                )

    @property
    def origins(self) -> list[str]:
        return [each.strip().rstrip("/").lower() for each in self.cors_origin or ()]


@dataclass(frozen=True)
class Limits:
    max_body_mb: int = setting(256, "The largest prediction request.", min=1)
    max_model_mb: int = setting(1024, "The largest uploaded model.", min=1, max=2047)
    max_uploads_mb: int = setting(1024, "Images held for all requests together.", min=1)
    max_files: int = setting(1000, "Files in one request.", min=1)
    max_pixels: int = setting(MAX_PIXELS, "Pixels in one image.", min=1)
    max_batch: int = setting(256, "Images in one batch, if the engine gains by as many.", min=1)
    max_queue: int = setting(512, "Images admitted to one version at a time.", min=1)
    max_wait_s: float = setting(20.0, "Refuse work once the queue is this long.", min=0)
    timeout_s: float = setting(300.0, "The deadline for a prediction request.", min=0.001)
    memory_budget_mb: int | None = setting(
        None,
        "For loaded versions and explanations.",
        min=1,
        show_default="70% of what the process may use",
    )


@dataclass(frozen=True)
class Monitoring:
    review_queue: int = setting(
        0,
        "Keep this many of each ensemble's latest images that need review. 0 keeps none.",
        min=0,
        max=10_000,
    )
    max_feedback_mb: int = setting(
        4096, "For each ensemble's feedback, and as much again for its review queue.", min=1
    )
    shadow_share: float = setting(
        0.25, "The share of live traffic that NAME@shadow answers too.", min=0, max=1
    )


@dataclass(frozen=True)
class ClusterSettings:
    ray: str | None = setting(None, RAY, metavar="ADDRESS")
    replicas: str | None = setting(
        None, "On Ray: a number, or a range such as 2-8 to autoscale.", show_default="1"
    )
