"""Spans of a real server, read back from OTLP receivers on loopback."""

import contextlib
import secrets
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import (
    trace_service_pb2 as otlp,
    trace_service_pb2_grpc as otlp_grpc,
)

from tests.servers import Server, eventually, ok, post_group, text_item

KEY, PROMPT, CLIENTS_SPAN = "a-secret-key", "a-secret-prompt", "00f067aa0ba902b7"


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    def trace(self, headers, last):
        """Once a span named `last` has come: the spans of the headers' trace, by their paths of names."""
        trace_id = headers["traceparent"].split("-")[1]

        def spans():
            scopes = (
                scope
                for export in self.exports
                for each in export.resource_spans
                for scope in each.scope_spans
            )
            return {
                s.span_id.hex(): s for scope in scopes for s in scope.spans if s.trace_id.hex() == trace_id
            }

        eventually(
            lambda: (
                {last, CLIENTS_SPAN}
                <= {x for s in spans().values() for x in (s.name, s.parent_span_id.hex())}
            )
        )
        found = spans()

        def path(span):
            parent = span.parent_span_id.hex()
            return (span.name,) if parent == CLIENTS_SPAN else (*path(found[parent]), span.name)

        return {path(span): span for span in found.values()}


@contextlib.contextmanager
def over_http(receiver):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            receiver.Export(
                otlp.ExportTraceServiceRequest.FromString(
                    self.rfile.read(int(self.headers["Content-Length"]))
                ),
                None,
            )
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield listener.server_port
        finally:
            listener.shutdown()


def traced_server(folder, port, **variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")  # Older exporters take its empty value for a URL.
        for name, value in (
            {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "BSP_SCHEDULE_DELAY": "50"} | variables
        ).items():
            patch.setenv(f"OTEL_{name}", value)
        return Server(folder, {"api_keys": {"alice": KEY}}, KEY)


@pytest.fixture(scope="module")
def traced(tmp_path_factory, llama):
    with (
        over_http(receiver := Receiver()) as port,
        traced_server(tmp_path_factory.mktemp("traced"), port) as server,
    ):
        yield (
            server,
            receiver,
            server.client.start_run(llama, lora=True, learning_rate=1e-3, groups_per_step=1),
        )


def new_trace():
    return {"traceparent": f"00-{secrets.token_hex(16)}-{CLIENTS_SPAN}-01"}


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def within(inner, outer):
    return (
        outer.start_time_unix_nano
        <= inner.start_time_unix_nano
        < inner.end_time_unix_nano
        <= outer.end_time_unix_nano
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_samples_trace_goes_from_the_client_into_the_worker(traced, stream):
    server, receiver, run = traced
    server.chat(run.model, headers := new_trace(), stream=stream, ignore_eos=True).raise_for_status()
    spans = receiver.trace(headers, "sample")
    generate = ("POST /v1/chat/completions", "sample", "worker.generate")
    assert attributes(spans[generate])["arbor.completion_tokens"] == 4
    assert attributes(spans[generate[:2]])["arbor.model"] == run.model
    assert attributes(spans[generate[:1]])["http.response.status_code"] == 200
    assert all(
        within(spans[*generate, f"worker.{phase}"], spans[generate]) for phase in ("prefill", "decode")
    )
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "arbor"


def test_each_steps_trace_goes_from_the_post_that_closed_it_into_the_trainer(traced):
    server, receiver, run = traced
    body, traces = (
        {"job_id": run.job_id, "batch": [text_item("a", 0), text_item("b", 1)]},
        [new_trace(), new_trace()],
    )
    for headers in traces:
        ok(server.http.post("fine_tuning/grpo/step", json=body, headers=headers))
    for step, headers in enumerate(traces, 1):
        spans, train = receiver.trace(headers, "train"), ("POST /v1/fine_tuning/grpo/step", "train")
        assert attributes(spans[train]) == {"arbor.run": run.job_id, "arbor.step": step}
        for operation in ("trainer.ForwardBackward", "trainer.OptimizerStep", "trainer.Publish"):
            assert within(spans[*train, operation, "trainer.rank"], spans[*train, operation])
        assert within(spans[*train, "worker.load_weights"], spans[train])


def test_spans_hold_no_prompt_key_secret_path_or_error_message(traced):
    server, receiver, run = traced
    ok(server.chat(run.model, messages=[{"role": "user", "content": PROMPT}]))
    failing = new_trace()
    assert PROMPT in server.chat(f"/{PROMPT}", failing).text
    for path in (f"api/v1/downloads/{KEY}/file?key={KEY}", f"no/route/{KEY}"):
        server.http.get(server.url.removesuffix("v1/") + path, headers=(last := new_trace()))
    assert ("GET",) in receiver.trace(last, "GET")
    sample = receiver.trace(failing, "sample")["POST /v1/chat/completions", "sample"]
    assert attributes(sample)["error.type"] == "ModelNotFound"
    everything = b"".join(export.SerializeToString() for export in receiver.exports)
    assert b"GET /api/v1/downloads/{secret}/{name}" in everything
    assert b"a-secret" not in everything


def test_grpc_works_too_and_the_last_spans_leave_at_the_exit(tmp_path):
    listener = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(receiver := Receiver(), listener)
    port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    variables = {
        "EXPORTER_OTLP_PROTOCOL": "grpc",
        "SERVICE_NAME": "ours",
        "PROPAGATORS": "b3",
        "BSP_SCHEDULE_DELAY": "600000",
    }
    try:
        with traced_server(tmp_path, port, **variables) as server:
            ok(server.http.get("runs", headers=(headers := new_trace())))
        assert ("GET /v1/runs",) in receiver.trace(headers, "GET /v1/runs")
        assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "ours"
    finally:
        listener.stop(0)


@pytest.mark.faults
def test_a_collector_that_never_answers_holds_up_neither_work_nor_the_exit(tmp_path, llama):
    variables = {
        "EXPORTER_OTLP_TIMEOUT": "100000",
        "BSP_MAX_QUEUE_SIZE": "4",
        "BSP_MAX_EXPORT_BATCH_SIZE": "4",
    }
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        traced_server(tmp_path, silent.getsockname()[1], **variables) as server,
    ):
        post_group(run := server.client.start_run(llama, lora=True, groups_per_step=1))
        assert run.update_model().policy_version == 1
        silent.settimeout(60)
        with silent.accept()[0]:
            assert not server.kill(signal.SIGTERM)
