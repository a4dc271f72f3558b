"""The routes that sample, which a fast GPU needs answered thousands of times a second."""

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from arbor.api.openai.requests import headers_of
from arbor.api.parsing import parsed_body


class SamplingRoute(APIRoute):
    """Calls `endpoint(body, server, headers, connection)` itself: FastAPI's dependencies cost too much.

    FastAPI still describes the route from that signature, and reports a wrong method or content type.
    """

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, server = Request(scope, receive), scope["app"].state.services
        if scope["method"] == "POST" and (body := await parsed_body(request, self)):
            response = await self.endpoint(body, server, await headers_of(request, server), request)
            await response(scope, receive, send)
        else:
            await super().handle(scope, receive, send)
