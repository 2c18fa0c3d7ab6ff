"""Feedback and the review queue: the only routes through which an upload is kept or read back."""

import asyncio
import unicodedata
from collections.abc import Collection
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from pydantic import AfterValidator, BaseModel, Field

from polyvote.app.server import uploads
from polyvote.app.server.errors import ApiError
from polyvote.app.server.review_queue import submission
from polyvote.app.server.routes.predict import error_for, run_request
from polyvote.app.server.routes.registry import NameInPath
from polyvote.app.server.service import ServiceDep
from polyvote.app.settings import MEBIBYTE
from polyvote.common.errors import InvalidInputError, NotFoundError
from polyvote.common.labels import clean_name, spelled_as
from polyvote.common.options import ServerOptions
from polyvote.common.records import MAX_VERSION, Record, validating
from polyvote.inference.batcher import ImageFile
from polyvote.inference.replies import Failure
from polyvote.registry import Feedback

router = APIRouter(tags=["feedback"])

IdInPath = Annotated[str, Path(pattern=r"^[0-9a-f]{8,64}$")]
_HOW_TO_SEND = (
    "send one multipart `file` with its `label`, as in `curl -F file=@a.png -F label=cat`"
)


def _plain_text(text: str) -> str:
    if not (text := clean_name(text)) or any(unicodedata.category(c) in ("Cc", "Cs") for c in text):
        raise ValueError("it must be plain text, and not empty")
    return text


Text = Annotated[str, Field(max_length=200), AfterValidator(_plain_text)]


class FeedbackForm(Record):
    label: Text = Field(description="The right one. Letter case is ignored.")
    sender: Text | None = Field(None, description="Who says so. By default, the client's address.")
    version: int | None = Field(
        None, ge=1, le=MAX_VERSION, description="Whose answer to record. By default, the live one."
    )
    new_label: bool = Field(False, description="Confirms a label that the ensemble does not have.")


class FeedbackList(BaseModel):
    feedback: list[Feedback] = Field(description="Oldest first.")


def _describe_form() -> dict[str, object]:
    form = FeedbackForm.model_json_schema()
    form["properties"]["file"] = {"type": "string", "format": "binary", "description": "The image."}
    form["required"].append("file")
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


@router.post("/ensembles/{name}/feedback", status_code=201, openapi_extra=_describe_form())
async def send_feedback(name: NameInPath, request: Request, service: ServiceDep) -> Feedback:
    """Keep an image with its right label, for the next training. It replaces any earlier label."""
    service.require_lasting_storage()
    if request.query_params or not uploads.is_form(request):
        raise InvalidInputError(_HOW_TO_SEND)
    files, texts = await uploads.read_form(
        request, service.limits.max_files, FeedbackForm.model_fields, advice=_HOW_TO_SEND
    )
    if len(files) != 1:
        raise InvalidInputError(_HOW_TO_SEND)
    with validating("cannot use the form"):
        # A browser sends the fields that were left empty too.
        form = FeedbackForm.model_validate({key: text for key, text in texts.items() if text})

    async def read_body() -> tuple[list[ImageFile], ServerOptions]:
        return files, ServerOptions(max_pixels=service.limits.max_pixels, track=False)

    # This also shows that training will be able to read the file.
    reference = f"{name}@{form.version}" if form.version else name
    reply, manifest = await run_request(request, reference, read_body)
    if isinstance(prediction := reply.predictions[0], Failure):
        raise error_for([prediction])
    store = service.registry.feedback
    label = _confirmed(form, manifest.labels, await asyncio.to_thread(store.labels, name))
    sender = form.sender or (request.client.host if request.client else None)
    return await asyncio.to_thread(
        store.add,
        name,
        files[0].data,
        label,
        submission(prediction, reply.version, sender),
        max_bytes=service.monitoring.max_feedback_mb * MEBIBYTE,
    )


def _confirmed(form: FeedbackForm, known: Collection[str], sent_before: Collection[str]) -> str:
    if label := spelled_as(form.label, known) or spelled_as(form.label, sent_before):
        return label
    if form.new_label:
        return form.label
    raise ApiError(
        422,
        "new_label",
        f"the ensemble has no label {form.label!r}; it has {', '.join(map(repr, [*known][:20]))}. "
        "If this is a new class, send it again with new_label=true",
    )


@router.get("/ensembles/{name}/feedback")
async def list_feedback(name: NameInPath, service: ServiceDep) -> FeedbackList:
    """The images that have been labelled."""
    return FeedbackList(feedback=await asyncio.to_thread(service.registry.feedback.entries, name))


@router.delete("/ensembles/{name}/feedback/{id}", status_code=204)
async def delete_feedback(name: NameInPath, id: IdInPath, service: ServiceDep) -> None:
    """Delete an image that is labelled, or that waits in the review queue."""
    await asyncio.to_thread(service.registry.feedback.delete, name, [id])


@router.get("/ensembles/{name}/review")
async def list_review_queue(name: NameInPath, service: ServiceDep) -> FeedbackList:
    """The images that wait for a label. Sending one as feedback takes it out of the queue."""
    store = service.registry.feedback
    return FeedbackList(feedback=await asyncio.to_thread(store.entries, name, queued=True))


@router.get("/ensembles/{name}/review/{id}", response_class=Response)
async def read_queued_image(name: NameInPath, id: IdInPath, service: ServiceDep) -> Response:
    """The file of an image in the review queue, as it was uploaded."""

    def read() -> bytes:
        entry = (store := service.registry.feedback).find(name, id)
        if entry.label or not (path := store.file(entry)):
            raise NotFoundError("that image is not in this machine's review queue")
        return path.read_bytes()

    # A browser must neither keep it nor take it for a page.
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(await asyncio.to_thread(read), 200, headers, "application/octet-stream")
