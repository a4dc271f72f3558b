"""OpenTelemetry spans. The server makes them all, from the times that ranks and workers report.

Child processes therefore need no exporter, and lose no spans when they are stopped. Error messages and URLs
can hold prompts and keys, so neither goes into a span.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import trace
from opentelemetry.context import Context

# Arbor's own tracer. With OpenTelemetry's global provider, FastAPI would add spans that show whole URLs.
_tracer: trace.Tracer = trace.NoOpTracer()
_NO_SPAN = nullcontext(trace.INVALID_SPAN)


def export_through(provider: trace.TracerProvider) -> None:
    global _tracer
    _tracer = provider.get_tracer("arbor")


def is_exporting() -> bool:
    return not isinstance(_tracer, trace.NoOpTracer)


def span(
    name: str,
    parent: Context | None = None,
    kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    **attributes: str | int,
) -> AbstractContextManager[trace.Span]:
    """Trace the block as a span, under `parent` or else the current span. An error records only its type."""
    return _exported_span(name, parent, kind, attributes) if is_exporting() else _NO_SPAN


@contextmanager
def _exported_span(
    name: str, parent: Context | None, kind: trace.SpanKind, attributes: dict[str, str | int]
) -> Iterator[trace.Span]:
    with _tracer.start_as_current_span(
        name, parent, kind, _prefixed(attributes), record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except Exception as error:
            mark_failed(current, type(error).__name__)
            raise


def annotate(**attributes: str | int) -> None:
    """Add attributes to the current span."""
    if is_exporting():
        trace.get_current_span().set_attributes(_prefixed(attributes))


def mark_failed(failed: trace.Span, kind: str) -> None:
    failed.set_attribute("error.type", kind)
    failed.set_status(trace.StatusCode.ERROR)


def add_past_span(name: str, began: float, ended: float, **attributes: str | int) -> None:
    """Record a span for work that another process has finished. The times are from `time.time()`."""
    _tracer.start_span(name, attributes=_prefixed(attributes), start_time=int(began * 1e9)).end(
        int(ended * 1e9)
    )


def current_parent() -> Context:
    """Capture the current span, to be the parent of work that another task will do later."""
    return trace.set_span_in_context(
        trace.NonRecordingSpan(trace.get_current_span().get_span_context()), Context()
    )


def _prefixed(attributes: dict[str, str | int]) -> dict[str, str | int]:
    return {f"arbor.{name}": value for name, value in attributes.items()}
