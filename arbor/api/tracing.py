"""A span for each request, within the trace that its `traceparent` header names."""

import re

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arbor.protocol.tracing import is_exporting, mark_failed, span


class TracingMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._propagator = app, TraceContextTextMapPropagator()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (is_exporting() and scope["type"] == "http" and _deserves_a_span(scope)):
            return await self._app(scope, receive, send)

        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start" and request.is_recording():
                request.set_attribute("http.response.status_code", status := message["status"])
                if status >= 500:
                    mark_failed(request, str(status))
            await send(message)

        parent = self._propagator.extract(Headers(scope=scope), Context())
        with span(scope["method"], parent, SpanKind.SERVER) as request:
            request.set_attribute("http.request.method", scope["method"])
            try:
                return await self._app(scope, receive, answer)
            finally:
                if request.is_recording() and "route" in scope:
                    request.set_attribute("http.route", route := _route_of(scope))
                    request.update_name(f"{scope['method']} {route}")


def _deserves_a_span(scope: Scope) -> bool:
    """Untraced GET requests get no span, since the dashboard and health checks make them all the time."""
    return scope["method"] == "POST" or "traceparent" in Headers(scope=scope)


def _route_of(scope: Scope) -> str:
    """The URL path with placeholders such as `{job_id}` in place of their values, which can be secrets."""
    path: str = scope["path"]
    for name, value in scope["path_params"].items():
        path = re.sub(f"(?<=/){re.escape(str(value))}(?=/|$)", f"{{{name}}}", path)
    return path
