"""Refusals, and the one place where any error becomes an HTTP reply."""

import logging
import math
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from polyvote.common import errors
from polyvote.common.records import describe_problems
from polyvote.inference.replies import Problem

logger = logging.getLogger(__name__)

CALLER_LEFT = 499  # nginx's convention; only logs and metrics ever see it

_STATUS_OF = {
    errors.InvalidInputError: 422,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.StorageError: 507,
}


class ErrorReply(BaseModel):
    error: Problem


class RefusalError(HTTPException):
    """An HTTPException, because FastAPI lets no other kind out of reading a body."""

    def __init__(self, status: int, code: str, message: str, retry_after_s: float | None = None):
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if retry_after_s is not None:
            headers["Retry-After"] = str(max(1, math.ceil(retry_after_s)))
        super().__init__(status, message, headers)
        self.code = code


def too_large(message: str) -> RefusalError:
    return RefusalError(413, "too_large", message)


def overloaded(message: str, retry_after_s: float) -> RefusalError:
    return RefusalError(429, "overloaded", message, retry_after_s)


def as_refusal(error: Exception) -> RefusalError:
    match error:
        case RefusalError():
            return error
        case HTTPException(status_code=status):
            refusal = RefusalError(status, HTTPStatus(status).name.lower(), error.detail)
            refusal.headers = error.headers
            return refusal
        case RequestValidationError():
            return RefusalError(422, "invalid_input", describe_problems(error.errors()))
        case ClientDisconnect():
            return RefusalError(CALLER_LEFT, "caller_left", "the caller closed the connection")
    for kind, status in _STATUS_OF.items():
        if isinstance(error, kind):
            return RefusalError(status, error.code, str(error))
    logger.error("unexpected error", exc_info=error)
    return RefusalError(500, "internal_error", "the server's log has the details")


def error_response(refusal: RefusalError, path: str) -> Response:
    # JSON can smuggle in half a surrogate pair, which a message may quote and UTF-8 cannot hold.
    message = refusal.detail.encode(errors="replace").decode()
    if f"{path}/".startswith("/v2/"):  # that protocol has its own form
        status = 400 if refusal.status_code == 422 else refusal.status_code
        return JSONResponse({"error": f"{refusal.code}: {message}"}, status, refusal.headers)
    body = ErrorReply(error=Problem(code=refusal.code, message=message)).model_dump_json()
    return Response(body, refusal.status_code, refusal.headers, "application/json")
