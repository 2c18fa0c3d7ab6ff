"""What every route that classifies shares: admission, the deadline, and callers who leave."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from starlette.requests import ClientDisconnect, Request

from polyvote.app.server.errors import RefusalError
from polyvote.app.server.residents import RETRY_AFTER_FAILURE_S
from polyvote.app.server.service import Service
from polyvote.app.server.uploads import Upload
from polyvote.common.errors import ConflictError, InferenceError
from polyvote.common.machine import Stopwatch
from polyvote.common.options import PredictOptions
from polyvote.inference.replies import Failure, PredictReply
from polyvote.models.manifest import Manifest

ReadBody = Callable[[], Awaitable[tuple[Sequence[Upload], PredictOptions]]]


async def ask(
    request: Request, ensemble: str | None, read_body: ReadBody, timeout_s: float | None = None
) -> tuple[PredictReply, Manifest]:
    stopwatch = Stopwatch()
    service: Service = request.app.state.service
    routing, limit_s = service.routing, service.limits.timeout_s
    timeout_s = min(limit_s, timeout_s or limit_s)
    try:
        async with (
            asyncio.timeout(timeout_s) as deadline,
            routing.using(await routing.pick(ensemble)) as version,
        ):
            version.free_places()  # a refusal is cheapest before the body has been read
            uploads, question = await read_body()
            version.ensemble.manifest.choose_mode(question.mode, question.fusion)
            with _unless_caller_leaves(request, deadline):
                reply = await version.predict(uploads, question)
    except TimeoutError as error:
        raise RefusalError(504, "deadline_exceeded", f"no answer within {timeout_s:g} s") from error
    except ConflictError as error:
        # The request is sound; it is the version that cannot be loaded now.
        raise RefusalError(503, error.code, str(error), RETRY_AFTER_FAILURE_S) from error
    reply.timing_ms.total = stopwatch.ms
    service.monitor.observe(reply)
    return reply, version.ensemble.manifest


def refusal_for(failures: Sequence[Failure]) -> RefusalError:
    code = failures[0].error.code
    causes = "; ".join(f"{each.filename}: {each.error.message}" for each in failures[:5])
    return RefusalError({"too_large": 413, InferenceError.code: 503}.get(code, 422), code, causes)


@contextmanager
def _unless_caller_leaves(request: Request, deadline: asyncio.Timeout) -> Iterator[None]:
    async def watch() -> None:
        await request.receive()  # with the body read, only a disconnect is still to come
        if not deadline.expired():
            deadline.reschedule(0)

    watching = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()
