"""The server's settings. Each field is also a flag and a `POLYVOTE_*` variable."""

from dataclasses import dataclass

from polyvote.limits import MAX_PIXELS
from polyvote.options import setting

MEBIBYTE = 1 << 20


@dataclass(frozen=True)
class ServerSettings:
    ensemble: str | None = setting(None, "The default ensemble, loaded before the server is ready.")
    host: str = setting("127.0.0.1", "Any address but loopback turns the API key on.")
    port: int = setting(8000, "0 takes a free one.", min=0, max=65535)
    public: bool = setting(False, "Generate no API key, whatever the address.")
    api_key: str | None = setting(None, "Guards reads and predictions.")
    admin_token: str | None = setting(None, "Guards changes. Generated if left out.")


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
        None, "For loaded versions.", min=1, show_default="70% of what the process may use"
    )
