"""Parsing and validating a large JSON body in a thread, since FastAPI would block the event loop with it."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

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
            if self.body_field and len(content) > _LARGE_BYTES:
                model: Any = self.body_field.field_info.annotation
                if parsed := await asyncio.to_thread(_parse, content, model):
                    request = _ParsedRequest(request, content, parsed)
            return await handle(request)

        return parse_and_handle


def _parse(content: bytes, model: type[BaseModel]) -> BaseModel | None:
    """Parse and validate a body. Returns None for invalid JSON, so that FastAPI reports that itself."""
    try:
        # The no-op `object_hook` makes the C parser call Python code, so other threads can take the GIL.
        return model.model_validate(json.loads(content, object_hook=lambda fields: fields))
    except ValidationError as error:
        problems = error.errors(include_input=False)
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in problems]) from None
    except (ValueError, RecursionError):
        return None
