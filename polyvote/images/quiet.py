"""Keeps the decoding libraries from writing about users' files to standard error."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_logged: ContextVar[list[logging.LogRecord] | None] = ContextVar("logged", default=None)


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back what the libraries log in this thread, and drop their warnings."""
    # `warnings.catch_warnings` is not thread-safe, so this filter is left in place.
    warnings.filterwarnings("ignore", module=r"(PIL|pydicom|tifffile)\.")
    token = _logged.set([])
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _logged.reset(token)


def raise_logged_errors() -> None:
    """Fail on damage that a library only logged before carrying on without the damaged part."""
    for record in _logged.get() or ():
        if record.levelno >= logging.ERROR:
            raise ValueError(record.getMessage())


def _hold_back(record: logging.LogRecord) -> bool:
    records = _logged.get()
    if records is not None:
        records.append(record)
    return records is None


for _name in (
    "imagecodecs",
    "pydicom",
    "pydicom.pixels.decoders.base",
    "pydicom.pixels.utils",
    "tifffile",
):
    logging.getLogger(_name).addFilter(_hold_back)
