"""Building the FastAPI application from its routes and middleware, and the uvicorn server that runs it."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from arbor.api import (
    aliases,
    anthropic,
    dashboard,
    episodes,
    evaluations,
    fine_tuning,
    groups,
    grpo,
    loops,
    monitoring,
    rows,
    runs,
    sessions,
    tinker,
    verdicts,
)
from arbor.api.access import AccessMiddleware
from arbor.api.arbor_ai import launch
from arbor.api.connections import ConnectionProtocol
from arbor.api.failures import report
from arbor.api.openai import chat, completions, models, responses
from arbor.api.openai.route import SamplingRoute
from arbor.api.services import Services
from arbor.api.tracing import TracingMiddleware
from arbor.errors import ArborError

_ADDRESSES = episodes.ADDRESS, episodes.HELPERS_ADDRESS
# FastAPI would look for an OpenTelemetry provider at each request. Arbor makes its own spans.
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False}
_SAMPLING_ROUTES: dict[str, Callable[..., Any]] = {
    "/chat/completions": chat.chat_completions,
    "/messages": anthropic.messages,
    "/responses": responses.responses,
    "/completions": completions.completions,
    "/messages/count_tokens": anthropic.count_tokens,
}


def http_server(services: Services, host: str) -> uvicorn.Server:
    settings = uvicorn.Config(
        create_app(services, host),
        http=ConnectionProtocol,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=600,
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(settings)


def create_app(services: Services, host: str) -> FastAPI:
    # The interactive docs are off because they load scripts from the internet.
    app = FastAPI(
        title="Arbor", version=version("arbor-rl"), docs_url=None, redoc_url=None, telemetry=_NO_TELEMETRY
    )
    app.state.services = services
    _add_sampling_routes(app)
    for module in (
        models,
        grpo,
        launch,
        fine_tuning,
        runs,
        groups,
        episodes,
        evaluations,
        verdicts,
        sessions,
        aliases,
    ):
        app.include_router(module.router, prefix="/v1")
    for address in _ADDRESSES:
        app.include_router(models.router, prefix=address, include_in_schema=False)
    for module in (dashboard, monitoring):
        app.include_router(module.router)
    tinker.serve_on(app)
    loops.serve_on(app)
    app.add_middleware(AccessMiddleware, server=services, host=host, keyless=tinker.DOWNLOADS)
    app.add_middleware(TracingMiddleware)
    for kind in (ArborError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, report)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


def _add_sampling_routes(app: FastAPI) -> None:
    """These come first and are in no router of their own, since FastAPI tries all routers in turn."""
    add = partial(app.router.add_api_route, methods=["POST"], route_class_override=SamplingRoute)
    add("/v1/rows/completions", rows.row_completions)
    for path, endpoint in _SAMPLING_ROUTES.items():
        for prefix in ("/v1", *_ADDRESSES):
            add(prefix + path, endpoint, include_in_schema=prefix == "/v1")
