"""Reads the images of a request into memory: users' images never touch the disk."""

import sys
from collections.abc import Collection

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from polyvote.app.server import encoded_images
from polyvote.app.server.errors import too_large
from polyvote.common.errors import InvalidInputError
from polyvote.images.inputs import EncodedArray
from polyvote.inference.batcher import ImageFile

_FILE_FIELDS = ("files", "file")
_HOW_TO_SEND = "send images as multipart `files`, as in `curl -F files=@a.png`, or one as the body"


class _Parser(MultiPartParser):
    spool_max_size = sys.maxsize
    complete = False

    def on_end(self) -> None:
        self.complete = True


def is_form(request: Request) -> bool:
    # Any other type says little: curl labels --data-binary as a form unless told otherwise.
    return request.headers.get("content-type", "").lower().startswith("multipart/")


async def read_images(request: Request, max_files: int) -> list[ImageFile]:
    if not is_form(request):
        return encoded_images.read_body(await request.body(), max_files)
    uploads, _ = await read_form(
        request, max_files, advice=f"{_HOW_TO_SEND}; options go in the query"
    )
    if not uploads:
        raise InvalidInputError(f"the request has no image: {_HOW_TO_SEND}")
    return uploads


async def read_form(
    request: Request, max_files: int, text_fields: Collection[str] = (), *, advice: str
) -> tuple[list[ImageFile], dict[str, str]]:
    """The files, and those of the `text_fields` that are there. Any other field is refused."""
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

    uploads, texts = [], {}
    for field, value in form.multi_items():
        if isinstance(value, UploadFile) and field in _FILE_FIELDS:
            data, is_array = await value.read(), value.content_type == EncodedArray.MEDIA_TYPE
            uploads.append(
                ImageFile(value.filename or "", EncodedArray(data) if is_array else data)
            )
            await value.close()
        elif isinstance(value, str) and field in text_fields and field not in texts:
            texts[field] = value
        else:  # ignoring it could silently drop an option
            raise InvalidInputError(f"cannot use the field {field[:40]!r}: {advice}")
    return uploads, texts
