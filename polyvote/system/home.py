"""Where Polyvote keeps its state."""

import contextlib
import os
import stat
from pathlib import Path

import platformdirs

# Polyvote's own, and what a new volume or a file manager leaves in an empty folder.
_OWN_ENTRIES = (
    *("registry.db", "store", "probes", "shared", "credentials", "reserve", "runs", "scratch"),
    *("cache", "demo", "ray", "huggingface", "tmp", "lost+found", ".DS_Store"),
)


def find_home(given: Path | None = None) -> Path:
    """The folder given, else `POLYVOTE_HOME`, else the platform's folder for user data."""
    chosen = given or os.environ.get("POLYVOTE_HOME") or platformdirs.user_data_path("polyvote")
    return Path(chosen).expanduser().absolute()


def compiled_folder(home: Path) -> Path:
    """Holds a folder for each model file, by its hash, with what engines have compiled of it."""
    return home / "cache" / "compiled"


def make_home(home: Path) -> None:
    """Private, since it will hold credentials and samples of the user's images."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    mode = stat.S_IMODE(home.stat().st_mode)
    # Others keep a folder that is meant for all, as /tmp is, or that holds other things too.
    if mode & 0o077 and not mode & stat.S_ISVTX:
        with contextlib.suppress(OSError):  # it is read-only, or another user's
            if all(path.name.startswith(_OWN_ENTRIES) for path in home.iterdir()):
                home.chmod(mode & ~0o077)
