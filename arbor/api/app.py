"""The FastAPI application, and the one shape of its errors."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from arbor.api import grpo, launch, openai, runs
from arbor.api.dialects import MendedPaths
from arbor.api.services import Services
from arbor.errors import ArborError, describe_problems


def create_app(services: Services) -> FastAPI:
    # The interactive docs are off because they load scripts from the internet.
    app = FastAPI(title="Arbor", version=version("arbor-rl"), docs_url=None, redoc_url=None)
    app.state.services = services
    for router in (openai.router, grpo.router, launch.router, runs.router):
        app.include_router(router, prefix="/v1")
    app.add_middleware(MendedPaths)
    for kind in (ArborError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _report)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


async def _report(request: Request, error: Exception) -> JSONResponse:
    match error:
        case ArborError():
            status, code, message = error.status, error.code, str(error)
        case RequestValidationError():
            status, code, message = 400, "invalid_request", _describe_request(request, error)
        case HTTPException():
            status, code = error.status_code, "invalid_request"
            message = f"{error.detail}: {request.method} {request.url.path}"
        case _:
            status, code, message = 500, "server_error", f"{type(error).__name__}: {error}"
    kind = "invalid_request_error" if status < 500 else "server_error"
    # A message can quote a user's text, which need not be valid Unicode.
    body = {"message": message.encode(errors="replace").decode(), "type": kind, "param": None, "code": code}
    # The openai SDK would repeat a 409 or 5xx, and get the same answer.
    return JSONResponse({"error": body}, status, headers={"x-should-retry": "false"})


def _describe_request(request: Request, error: RequestValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][-1]}"
    if isinstance(error.body, bytes):
        return "the body must be JSON, sent with the header Content-Type: application/json"
    return describe_problems(
        {**problem, "loc": problem["loc"][1:] or problem["loc"]} for problem in error.errors()
    )
