"""Assembles the FastAPI application."""

from collections.abc import Callable
from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from polyvote.app.credentials import Credentials
from polyvote.app.server.errors import ErrorReply
from polyvote.app.server.middleware import (
    DOCS_ASSETS,
    AuthMiddleware,
    BodyLimitMiddleware,
    RequestLogMiddleware,
    RootPathMiddleware,
    is_open,
)
from polyvote.app.server.routes import console, feedback, predict, registry, status, traffic, v2
from polyvote.app.server.service import Service
from polyvote.app.settings import ServerSettings


def create_app(
    service: Service,
    settings: ServerSettings,
    credentials: Credentials,
    on_failure: Callable[[Exception], None],
) -> FastAPI:
    """`on_failure` is called if the default ensemble cannot be loaded."""
    app = FastAPIOffline(
        title="Polyvote",
        version=version("polyvote"),
        summary="Classifies images with an ensemble of CNNs.",
        redoc_url=None,
        static_url=DOCS_ASSETS,
        swagger_ui_parameters={"validatorUrl": None},  # it would call its maker's server
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        lifespan=lambda _: service.running(on_failure),
        responses={code: {"model": ErrorReply} for code in ("4XX", "5XX")},
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), _pass_on),
    )
    app.state.service = service
    for routes in (predict, registry, feedback, traffic, status, v2, console):
        app.include_router(routes.router)
    app.mount(console.ASSETS, console.Assets(directory=console.FOLDER))
    if prefix := settings.root_path.strip("/"):
        app.add_middleware(RootPathMiddleware, root_path=f"/{prefix}")
    app.add_middleware(BodyLimitMiddleware, limits=service.limits)
    app.add_middleware(AuthMiddleware, credentials=credentials, origins=settings.origins)
    app.add_middleware(RequestLogMiddleware, monitor=service.monitor, sends_id=not service.replica)
    if settings.origins:  # outermost, so that a page can read refusals too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
    _document_credentials(app)
    return app


async def _pass_on(_request: Request, error: Exception) -> NoReturn:
    """Leave FastAPI's own errors to the middleware too, so that all replies have one form."""
    raise error


def _document_credentials(app: FastAPI) -> None:
    """Authentication is middleware, so FastAPI does not know of it."""
    generate = app.openapi

    def openapi() -> dict[str, object]:
        schema = generate()
        bearer = {"type": "http", "scheme": "bearer", "description": "See `polyvote token`."}
        schema["components"]["securitySchemes"] = {"bearer": bearer}
        for path, operations in schema["paths"].items():
            for method, operation in operations.items():
                operation["security"] = [] if is_open(method.upper(), path) else [{"bearer": []}]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
