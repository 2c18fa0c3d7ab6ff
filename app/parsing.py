"""Comma-separated values, as typed in a flag, a query or a form."""

import csv
import re
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING

from polyvote.common.errors import InvalidInputError
from polyvote.common.options import parse_range as parse_range

if TYPE_CHECKING:
    from polyvote.ensembling.operating_point import Sensitivity
    from polyvote.exchange.description import Stated


def parse_list[Value](
    text: str | None, kind: Callable[[str], Value], name: str
) -> list[Value] | None:
    """A value that holds a comma goes in double quotes."""
    if text is None:
        return None
    try:
        return [kind(value) for value in next(csv.reader([text], skipinitialspace=True))]
    except (ValueError, csv.Error) as error:
        raise InvalidInputError(f"cannot read {name} from {text[:80]!r}: {error}") from error


def parse_stated(
    labels: str | list[str] | None,
    size: int | None,
    mean: str | None,
    std: str | None,
    resampling: str | None,
    bgr: bool | None,
) -> Stated:
    """What a user says about an ONNX file."""
    from polyvote.common.records import validating
    from polyvote.exchange.description import Stated

    with validating("cannot describe a model that way"):
        return Stated(
            labels=labels if isinstance(labels, list) else parse_list(labels, str, "the labels"),
            size=size,
            mean=parse_list(mean, float, "the mean"),
            std=parse_list(std, float, "the deviation"),
            resampling=resampling,
            bgr=bgr,
        )


def parse_replicas(text: str | None) -> range:
    """`3`, or `2-8` for every number from 2 to 8."""
    found = re.fullmatch(r"\s*(\d{1,4})(?:\s*(?:-|:|,|\.\.)\s*(\d{1,4}))?\s*", text or "1")
    counts = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not counts or counts[0] < 1:
        raise InvalidInputError("--replicas is a number from 1 up, or a range such as 2-8")
    return counts


def parse_sensitivity(text: str | None) -> Sensitivity | None:
    """`LABEL=0.95`, or `LABEL=95%`."""
    from polyvote.ensembling.operating_point import Sensitivity

    if text is None:
        return None
    found = re.fullmatch(r"(.+)=\s*(\d*[.,]?\d+)\s*(%?)\s*", text)
    share = float(found[2].replace(",", ".")) / (100 if found[3] else 1) if found else 0
    if not (found and 0 < share < 1):
        raise InvalidInputError(
            "--sensitivity is a label and a share above 0 and below 1, as in malignant=0.95"
        )
    return Sensitivity(unicodedata.normalize("NFC", found[1].strip()), share)
