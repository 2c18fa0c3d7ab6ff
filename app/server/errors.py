"""The one place where any error becomes an HTTP reply."""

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

CLIENT_CLOSED_REQUEST = 499  # nginx's convention; only logs and metrics ever see it

_STATUS_OF = {
    errors.InvalidInputError: 422,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.StorageError: 507,
}


class ErrorReply(BaseModel):
    error: Problem


class ApiError(HTTPException):
    """An HTTPException, because FastAPI lets no other kind out of reading a body."""

    def __init__(self, status: int, code: str, message: str, retry_after_s: float | None = None):
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if retry_after_s is not None:
            headers["Retry-After"] = str(max(1, math.ceil(retry_after_s)))
        super().__init__(status, message, headers)
        self.code = code


def too_large(message: str) -> ApiError:
    return ApiError(413, "too_large", message)


def overloaded(message: str, retry_after_s: float) -> ApiError:
    return ApiError(429, "overloaded", message, retry_after_s)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException(status_code=status):
            api_error = ApiError(status, HTTPStatus(status).name.lower(), error.detail)
            api_error.headers = error.headers
            return api_error
        case RequestValidationError():
            return ApiError(422, "invalid_input", describe_problems(error.errors()))
        case ClientDisconnect():
            return ApiError(
                CLIENT_CLOSED_REQUEST, "caller_left", "the client closed the connection"
            )
    for kind, status in _STATUS_OF.items():
        if isinstance(error, kind):
            return ApiError(status, error.code, str(error))
    logger.error("unexpected error", exc_info=error)
    return ApiError(500, "internal_error", "the server's log has the details")


def error_response(api_error: ApiError, path: str) -> Response:
    # JSON can smuggle in half a surrogate pair, which a message may quote and UTF-8 cannot hold.
    message = api_error.detail.encode(errors="replace").decode()
    if f"{path}/".startswith("/v2/"):  # that protocol has its own form
        status = 400 if api_error.status_code == 422 else api_error.status_code
        return JSONResponse({"error": f"{api_error.code}: {message}"}, status, api_error.headers)
    body = ErrorReply(error=Problem(code=api_error.code, message=message)).model_dump_json()
    return Response(body, api_error.status_code, api_error.headers, "application/json")
