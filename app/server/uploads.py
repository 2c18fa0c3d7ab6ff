"""Gets the images out of a prediction request."""

import sys
from typing import NamedTuple

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from polyvote.app.server.errors import too_large
from polyvote.common.errors import InvalidInputError
from polyvote.images.inputs import EncodedArray

_FILE_FIELDS = ("files", "file")
_HOW_TO_SEND = "send images as multipart `files`, as in `curl -F files=@a.png`, or one as the body"


class Upload(NamedTuple):
    filename: str
    data: bytes


class _Parser(MultiPartParser):
    spool_max_size = sys.maxsize  # users' images never touch the disk
    complete = False

    def on_end(self) -> None:
        self.complete = True


async def read_uploads(request: Request, max_files: int) -> list[Upload]:
    # Any other type is a raw image: curl labels --data-binary as a form unless told otherwise.
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return [Upload("image", await request.body())]

    parser = _Parser(request.headers, request.stream(), max_files=max_files)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise too_large(f"a request may hold {max_files} files (--max-files)") from error
        raise InvalidInputError(f"cannot read the multipart body: {error.message}") from error
    # The parser drops an unfinished last file without a word.
    if not parser.complete:
        raise InvalidInputError("the multipart body ends before its closing boundary")

    uploads = []
    for field, value in form.multi_items():
        # Ignoring a field could answer another question than the one that was asked.
        if field not in _FILE_FIELDS or not isinstance(value, UploadFile):
            raise InvalidInputError(
                f"cannot use the field {field[:40]!r}: {_HOW_TO_SEND}; options go in the query"
            )
        data, is_array = await value.read(), value.content_type == EncodedArray.MEDIA_TYPE
        uploads.append(Upload(value.filename or "", EncodedArray(data) if is_array else data))
        await value.close()
    if not uploads:
        raise InvalidInputError(f"the request has no image: {_HOW_TO_SEND}")
    return uploads
