"""Parsing and validating a large JSON body in a thread, since FastAPI would block the event loop with it."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, Literal, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from arbor.errors import InvalidInput
from arbor.protocol.gathering import in_thread_unless

Model = TypeVar("Model", bound=BaseModel)

_LARGE_BYTES = 2**16


class _ParsedRequest(Request):
    """A request whose body is parsed already. FastAPI does not validate an instance of its model again."""

    def __init__(self, request: Request, content: bytes, parsed: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._content, self._parsed = content, parsed

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> BaseModel:
        return self._parsed


class LargeBodyRoute(APIRoute):
    """A route that parses a large body in a thread. Its body, if any, must be one pydantic model."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            content = await request.body()
            if (
                self.body_field
                and len(content) > _LARGE_BYTES
                and (parsed := await parsed_body(request, self))
            ):
                request = _ParsedRequest(request, content, parsed)
            return await handle(request)

        return parse_and_handle


async def parsed_body(request: Request, route: APIRoute) -> BaseModel | None:
    """The body as the route's model. One that is not sent as plain JSON is left unread, for FastAPI."""
    if request.headers.get("content-type", "").partition(";")[0] != "application/json":
        return None
    assert route.body_field
    model: Any = route.body_field.field_info.annotation
    content = await request.body()
    return await in_thread_unless(len(content) <= _LARGE_BYTES, lambda: _parse(content, model))


def _parse(content: bytes, model: type[BaseModel]) -> BaseModel:
    # The no-op `object_hook` makes the C parser call Python code, so other threads can take the GIL.
    hook = (lambda fields: fields) if len(content) > _LARGE_BYTES else None
    try:
        return validated(model, json.loads(content, object_hook=hook), "body")
    except json.JSONDecodeError as error:
        raise InvalidInput(f"the body is not valid JSON: {error.msg} at character {error.pos}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None


def validated(model: type[Model], fields: object, part: Literal["body", "header"]) -> Model:
    """Validate a part of a request, and raise the error that FastAPI would."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problems = error.errors(include_input=False)
        raise RequestValidationError([each | {"loc": (part, *each["loc"])} for each in problems]) from None
