"""Sending spans to the collector that OpenTelemetry's standard variables name."""

import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version

from arbor.protocol import tracing

log = logging.getLogger(__name__)

# How long the server's exit waits for the collector to take the last spans.
_FLUSH_SECONDS = 1
_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}


@contextmanager
def exporting_spans() -> Iterator[None]:
    """Export spans if OTEL_* variables ask. A bad value only warns, as it may be meant for other programs."""
    shut_down = None
    if _setting("ENDPOINT") and "otlp" in (os.getenv("OTEL_TRACES_EXPORTER") or "otlp").lower():
        try:
            shut_down = _start_exporting(_setting("PROTOCOL") or "http/protobuf")
        except ImportError as error:
            log.warning("No traces are sent, since they need the extra arbor-rl[otel] (%s)", error)
        except Exception as error:
            log.warning("No traces are sent: %s", error)
    try:
        yield
    finally:
        flushing = threading.Thread(target=shut_down, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _setting(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


def _start_exporting(protocol: str) -> Callable[[], None]:
    """Export spans from a background thread, which drops any backlog. Returns the function that stops it."""
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if protocol not in _EXPORTERS:
        raise ValueError(f"the OTLP protocol must be {' or '.join(_EXPORTERS)}, not {protocol}")
    exporters = importlib.import_module(
        f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
    )
    defaults = Resource.create({"service.name": "arbor", "service.version": version("arbor-rl")})
    provider = TracerProvider(
        resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    tracing.export_through(provider)
    return provider.shutdown
