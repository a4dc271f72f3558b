"""The errors that Arbor reports to its users. Each knows its HTTP status and OpenAI-style code."""

from collections.abc import Iterable, Mapping
from typing import Any


class ArborError(Exception):
    """A failure whose message is meant for the user."""

    status = 500
    code = "server_error"


class InvalidInput(ArborError, ValueError):
    status = 400
    code = "invalid_request"


class ContextOverflow(InvalidInput):
    code = "context_length_exceeded"


class NotFound(ArborError, LookupError):
    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class RunEnded(ArborError):
    status = 409
    code = "run_ended"


class DevicesBusy(ArborError):
    status = 409
    code = "devices_busy"


class ClientGone(ArborError):
    status = 499
    code = "client_gone"


class ProcessFailed(ArborError, RuntimeError):
    code = "process_failed"


class DeadlineExceeded(ArborError, TimeoutError):
    status = 504
    code = "deadline_exceeded"


def describe_problems(problems: Iterable[Mapping[str, Any]]) -> str:
    """Turn pydantic's list of errors into one line that names each field."""
    lines = []
    for problem in list(problems)[:10]:
        field = ".".join(str(part) for part in problem["loc"])
        message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
        message = message.removeprefix("Value error, ")
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines)
