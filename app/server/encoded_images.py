"""Images that are sent as text: in base64, as data URLs, or as either inside JSON."""

import base64
import re
from typing import Annotated

from pydantic import AliasChoices, BaseModel, ConfigDict, FailFast, Field

from polyvote.app.server.errors import too_large
from polyvote.common.errors import InvalidInputError
from polyvote.common.records import validating
from polyvote.inference.batcher import ImageFile

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z]{2,10}://", re.IGNORECASE)
_TEXT_BODY = re.compile(rb'(?:\xef\xbb\xbf)?\s*(\{\s*["}]|data:)')
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


class NamedImage(BaseModel):
    model_config = ConfigDict(extra="forbid")
    filename: str = Field("image", max_length=1000)
    data: str


class ImagesInJson(BaseModel):
    # Ignoring a field could silently drop an option.
    model_config = ConfigDict(extra="forbid")
    images: str | Annotated[list[str | NamedImage], FailFast()] = Field(
        validation_alias=AliasChoices("images", "image")
    )


def from_base64(text: str) -> bytes:
    """It may be a data URL, be wrapped in lines, use the URL-safe alphabet, or lack its padding."""
    if _URL.match(text):
        raise InvalidInputError("the server never fetches a URL; send the image itself, in base64")
    start = found.end() if (found := _DATA_URL.match(text)) else 0
    digits = text[start:].translate(_URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InvalidInputError("in JSON, each image is a file in base64") from error


def read_body(body: bytes, max_files: int) -> list[ImageFile]:
    """Told by its first bytes, since clients label a body carelessly. No image file starts so."""
    if not (found := _TEXT_BODY.match(body)):
        return [ImageFile("image", body)]
    if found[1] == b"data:":
        return [ImageFile("image", from_base64(body[found.start(1) :].decode("latin-1")))]
    with validating('send {"image": BASE64} or {"images": [BASE64, ...]}; options go in the query'):
        given = ImagesInJson.model_validate_json(body[found.start(1) :]).images
    if not (images := [given] if isinstance(given, str) else given):
        raise InvalidInputError("the request has no image")
    if len(images) > max_files:
        raise too_large(f"a request may hold {max_files} files (--max-files)")
    named = (NamedImage(data=each) if isinstance(each, str) else each for each in images)
    return [ImageFile(each.filename, from_base64(each.data)) for each in named]
