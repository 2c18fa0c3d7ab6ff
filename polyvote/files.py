"""Reading the files that users name, with failures that harm only the one image."""

from pathlib import Path
from stat import S_ISREG

from polyvote.errors import ImageError
from polyvote.limits import MAX_IMAGE_BYTES


def read_file(path: Path) -> bytes:
    """The bytes of an image file, or `ImageError` if it is missing, unreadable or too large."""
    try:
        status = path.stat()
        # Opening a pipe would wait for ever, and a device may never end.
        if not S_ISREG(status.st_mode):
            raise ImageError("unreadable", "this is not a regular file")
        if status.st_size > MAX_IMAGE_BYTES:
            raise ImageError(
                "too_large",
                f"the file has {status.st_size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}",
            )
        return path.read_bytes()
    except FileNotFoundError as error:
        raise ImageError("unreadable", "the file is missing") from error
    except OSError as error:
        raise ImageError("unreadable", f"the file cannot be read: {error.strerror}") from error
