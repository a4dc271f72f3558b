"""Building the FastAPI application from its routes and middleware, and the uvicorn server that runs it."""

from importlib.metadata import version

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from arbor.api import (
    anthropic,
    dashboard,
    episodes,
    evaluations,
    fine_tuning,
    groups,
    grpo,
    loops,
    monitoring,
    openai,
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
from arbor.api.services import Services
from arbor.api.tracing import TracingMiddleware
from arbor.errors import ArborError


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
    app = FastAPI(title="Arbor", version=version("arbor-rl"), docs_url=None, redoc_url=None)
    app.state.services = services
    of_runs = runs, groups, episodes, evaluations, verdicts, sessions
    for module in (openai, anthropic, rows, grpo, launch, fine_tuning, *of_runs):
        app.include_router(module.router, prefix="/v1")
    for module in (openai, anthropic):
        for address in (episodes.ADDRESS, episodes.HELPERS_ADDRESS):
            app.include_router(module.router, prefix=address, include_in_schema=False)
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
