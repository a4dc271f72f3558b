"""Replies validate strictly against the openai SDK's types, and no part of a message is dropped."""

import json

import pydantic
import pytest
from openai import types
from openai.types import chat, fine_tuning, responses

from tests import tiny
from tests.api.test_openai import CALLS, THOUGHT, TOOLS, WEATHER
from tests.jobs import demonstrations, finished, submit
from tests.servers import HELLO, ok, refusal

SCHEMA = {"name": "any", "schema": {"type": "object", "properties": {}, "additionalProperties": False}}
NAMED = {"type": "function", "name": "weather"}
FLAT_TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    stages = [[THOUGHT], ["Looking."], [CALLS]]
    return tiny.make_scripted_model(tmp_path_factory.mktemp("wire"), stages, tiny.trl_template("qwen3"))


def validate(kind, value):
    pydantic.TypeAdapter(kind).validate_json(json.dumps(value), strict=True)


def events_of(response):
    lines = (line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


ROUTES = {
    "chat/completions": (chat.ChatCompletion, chat.ChatCompletionChunk, {"messages": HELLO}),
    "responses": (responses.Response, responses.ResponseStreamEvent, {"input": "hello"}),
    "completions": (types.Completion, None, {"prompt": "hello"}),
}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"max_tokens": 1}),
        ("chat/completions", {"tools": TOOLS, "n": 2, "logprobs": True, "top_logprobs": 2}),
        ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}),
        ("completions", {"logprobs": 2, "n": 2}),
        ("completions", {"echo": True, "max_tokens": 1}),
        ("responses", {"max_output_tokens": 1, "instructions": "Be brief.", "metadata": {"a": "b"}}),
        ("responses", {"tools": FLAT_TOOLS, "top_logprobs": 2}),
        ("responses", {"tools": FLAT_TOOLS, "tool_choice": NAMED, "max_output_tokens": 9}),
        (
            "responses",
            {
                "tools": FLAT_TOOLS,
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [NAMED]},
                "max_output_tokens": 9,
            },
        ),
        ("responses", {"text": {"format": {"type": "json_schema", **SCHEMA}}}),
    ],
)
def test_a_reply_and_each_event_of_its_stream_fit_the_sdks_types(server, model, route, fields):
    whole, event, prompt = ROUTES[route]
    body = {"model": model, "temperature": 0} | prompt | fields
    validate(whole, ok(server.http.post(route, json=body)))
    streamed = server.http.post(
        route, json=body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    events = events_of(streamed)
    assert events
    for each in events:
        # The SDK's one type for completions has no place for a chunk that is not the last, even OpenAI's.
        for choice in [] if event else each["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        validate(event or whole, each)


def test_models_files_and_jobs_fit_the_sdks_types(server, llama):
    job = finished(server, submit(server, llama, demonstrations(2), validation=demonstrations(1), n_epochs=2))
    lists = {
        "models": types.Model,
        "files": types.FileObject,
        "fine_tuning/jobs": fine_tuning.FineTuningJob,
        f"fine_tuning/jobs/{job.id}/events": fine_tuning.FineTuningJobEvent,
        f"fine_tuning/jobs/{job.id}/checkpoints": fine_tuning.jobs.FineTuningJobCheckpoint,
    }
    for route, kind in lists.items():
        listed = ok(server.http.get(route))["data"]
        assert listed
        validate(list[kind], listed)
    validate(types.FileDeleted, ok(server.http.delete(f"files/{job.training_file}")))
    validate(types.ErrorObject, server.http.get("files/none").json()["error"])


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "assistant", "content": None, "function_call": {"name": "WORD", "arguments": "{}"}}],
        [{"role": "function", "name": "weather", "content": "WORD"}],
        [{"role": "assistant", "content": None, "refusal": "WORD"}],
        [{"role": "assistant", "content": [{"type": "refusal", "refusal": "WORD"}]}],
        [{"role": "assistant", "content": "a", "reasoning_content": None, "reasoning": "WORD"}],
        [{"role": "assistant", "content": "a", "thinking": "WORD"}],
    ],
)
def test_every_part_of_a_message_reaches_the_prompt(server, model, messages):
    result = {"role": "tool", "content": "Sun"}
    reply = ok(server.chat(model, messages=[*HELLO, *messages, result], max_tokens=1, return_token_ids=True))
    assert "WORD" in tiny.make_tokenizer().decode(reply["prompt_token_ids"])


def test_a_summary_stands_in_for_reasoning_that_is_not_sent_back(server, model):
    def input_tokens(**reasoning):
        call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
        items = [*HELLO, {"type": "reasoning", **reasoning}, call]
        return ok(server.http.post("responses", json={"model": model, "input": items}))["usage"][
            "input_tokens"
        ]

    summary, content = ([{"type": kind, "text": "A thought"}] for kind in ("summary_text", "reasoning_text"))
    assert input_tokens(summary=[]) < input_tokens(summary=summary) == input_tokens(content=content)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "assistant", "audio": {"id": "1"}}, "audio"),
        ({"role": "user", "content": "a", "tool_calls": [{"function": {"name": "f"}}]}, "only an assistant"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "image_url"),
    ],
)
def test_a_part_that_cannot_is_refused(server, model, message, cause):
    assert cause in refusal(server.chat(model, messages=[*HELLO, message]), 400)
