"""Turning exceptions into error responses: in OpenAI's format, or Anthropic's or Loops' on their routes."""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from arbor.errors import as_arbor_error, describe_problems

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


async def report(request: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestValidationError():
            status, code, message = 400, "invalid_request", _describe_request(request, error)
        case HTTPException():
            status, code = error.status_code, "invalid_request"
            message = f"{error.detail}: {request.method} {request.scope['path']}"
        case _:
            known = as_arbor_error(error)
            status, code, message = known.status, known.code, str(known)
    kind = "invalid_request_error" if status < 500 else "server_error"
    # A message can quote a user's text, which need not be valid Unicode.
    message = message.encode(errors="replace").decode()
    body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    if request.scope["path"].endswith(("/v1/messages", "/v1/messages/count_tokens")):
        body = anthropic_error(status, message)
    # OpenAI's SDK would retry every 409 and 5xx, so this header names the statuses that are worth it.
    headers = {"x-should-retry": "true" if status in (429, 503) else "false"}
    if status == 401:
        headers["WWW-Authenticate"] = 'Basic realm="Arbor"'
    if request.scope["path"].startswith("/v1/loops/"):
        body["detail"] = message
        # Without these headers, the Loops SDK retries a 400 or a 404 for an hour. It waits for a busy server
        # only if the status is 502.
        headers |= {"X-Baseten-Error-Source": "06", "X-Baseten-Error-Code": code}
        status = 502 if status in (429, 503) else status
    return JSONResponse(body, status, headers)


def anthropic_error(status: int, message: str) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _describe_request(request: Request, error: RequestValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][-1]}"
    if isinstance(error.body, bytes):
        return "the body must be JSON, sent with the header Content-Type: application/json"
    return describe_problems(
        {**problem, "loc": problem["loc"][1:] or problem["loc"]} for problem in error.errors()
    )
