"""What agents send to the Responses route beyond a plain conversation: references, and every kind of tool."""

import json

import openai
import pytest
from openai.types import chat, responses
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from arbor.api.openai.chat import ChatBody
from arbor.api.openai.responses import ResponseBody
from arbor.runs import model_names
from tests import tiny
from tests.api.test_openai import CALLS, THOUGHT, WEATHER
from tests.api.test_wire_types import events_of, validate
from tests.light_server import LightServer
from tests.servers import ok, refusal

TOOLS = [{"type": "function", **WEATHER}]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": [PATCH, *TOOLS]}
OTHER_CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in [("mcp__files__weather", {"city": "Rome"}), ("patch", {"input": "a\nb"})]
)


def scripted(factory, calls):
    stages = [[THOUGHT], ["Looking."], [calls]]
    return tiny.make_scripted_model(factory.mktemp("responses"), stages, tiny.trl_template("qwen3"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted(tmp_path_factory, CALLS)


@pytest.fixture(scope="module")
def run(light_server, model):
    yield (run := light_server.client.start_run(model, lora=True))
    run.cancel()


def results_for(response):
    calls = [item for item in response["output"] if "call_id" in item]
    return [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "warm"} for call in calls
    ]


def prompt_of(server, run, **body):
    """The response, and the text that the model got."""
    response = ok(server.http.post("responses", json={"model": run.model, "session_id": "prompts"} | body))
    return response, run.episode("prompts", last=True)[0]["prompt"]


def test_references_give_the_prompt_that_the_whole_conversation_gives(light_server, run):
    def ask(**body):
        return prompt_of(light_server, run, tools=TOOLS, **body)

    history, references = [{"role": "user", "content": "hello"}], []
    response, _ = ask(input=history, instructions="Only at first.")
    assert [item["type"] for item in response["output"]] == ["reasoning", "message", *["function_call"] * 2]
    for instructions in ("Be brief.", None):
        results, previous = results_for(response), response["id"]
        history += response["output"] + results
        references += [{"type": "item_reference", "id": item["id"]} for item in response["output"]] + results
        _, whole = ask(input=history, instructions=instructions)
        assert ask(input=history[:1] + references, instructions=instructions)[1] == whole
        untyped = [{"id": item["id"]} if "id" in item else item for item in references]
        assert ask(input=history[:1] + untyped, instructions=instructions)[1] == whole
        response, continued = ask(input=results, previous_response_id=previous, instructions=instructions)
        assert (continued, response["previous_response_id"]) == (whole, previous)
    assert whole.count("warm") == 4


def test_a_response_of_a_run_can_be_continued_after_a_restart(server_type, tmp_path, model):
    with server_type(tmp_path) as server:
        run = server.client.start_run(model, lora=True)
        first, _ = prompt_of(server, run, input="remember me")
        server.kill()
        server.start()
        assert "remember me" in prompt_of(server, run, input="again", previous_response_id=first["id"])[1]


def test_other_models_responses_are_kept_for_their_user_within_a_limit(tmp_path, model, monkeypatch):
    monkeypatch.setattr(model_names, "_RECENT_BYTES_PER_USER", 2**18)
    with LightServer(tmp_path, {"api_keys": {"ann": "anns-key", "bo": "bos-key"}}, "anns-key") as server:

        def ask(key="anns-key", **body):
            body = {"model": model, "input": "hello"} | body
            return server.http.post("responses", json=body, headers={"X-API-Key": key})

        first, unkept = ok(ask()), ok(ask(store=False))
        second = ok(ask(previous_response_id=first["id"]))
        assert second["usage"]["input_tokens"] > 2 * first["usage"]["input_tokens"]
        assert first["id"] in refusal(ask("bos-key", previous_response_id=first["id"]), 404)
        assert "store: false" in refusal(ask(previous_response_id=unkept["id"]), 404)
        for number in range(40):
            ok(ask(input=f"{number} " * 1500))
        assert "expired" in refusal(ask(previous_response_id=first["id"]), 404)
        assert not any(b"39 39" in file.read_bytes() for file in server.storage.rglob("*") if file.is_file())


def test_an_image_from_a_tool_becomes_a_note_and_a_hosted_tool_is_left_out_in_chat_too(light_server, run):
    response, _ = prompt_of(light_server, run, input="hello", tools=TOOLS)
    results = [each | {"output": [{"type": "input_image"}]} for each in results_for(response)]
    _, prompt = prompt_of(light_server, run, input=results, previous_response_id=response["id"])
    assert prompt.count("cannot see") == 2
    messages = [{"role": "user", "content": "hello"}, {"role": "tool", "content": [{"type": "image_url"}]}]
    ok(light_server.chat(run.model, messages=messages, tools=[{"type": "web_search"}], session_id="chat"))
    (call,) = run.episode("chat")
    assert ("cannot see" in call["prompt"], "<tools>" in call["prompt"]) == (True, False)


def test_a_reference_to_no_item_is_refused(light_server, run):
    response, _ = prompt_of(light_server, run, input="hello", tools=TOOLS)
    for unknown in ("msg_123", response["output"][-1]["id"] + "0"):
        body = {"model": run.model, "input": [{"type": "item_reference", "id": unknown}]}
        assert unknown in refusal(light_server.http.post("responses", json=body), 400)
    plain = ok(light_server.http.post("completions", json={"model": run.model, "prompt": "hello"}))
    body = {"model": run.model, "previous_response_id": plain["id"]}
    assert "plain text" in refusal(light_server.http.post("responses", json=body), 400)
    assert "input" in refusal(light_server.http.post("responses", json={"model": run.model}), 400)


def test_namespaced_and_custom_tools_are_called_in_their_own_forms(light_server, tmp_path_factory):
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_label": "x"}, {"type": "tool_search"}]
    history = [{"type": "additional_tools", "tools": [PATCH]}, {"role": "user", "content": "hello"}]
    body = {"input": history, "tools": [*hosted, FILES], "client_metadata": {"a": "b"}}
    with light_server.client.start_run(scripted(tmp_path_factory, OTHER_CALLS), lora=True) as run:
        response, prompt = prompt_of(light_server, run, **body)
        events = events_of(
            light_server.http.post("responses", json=body | {"model": run.model, "stream": True})
        )
        results = results_for(response)
        _, echoed = prompt_of(light_server, run, **body | {"input": history + response["output"] + results})
        named = {"type": "custom", "name": "patch", "namespace": FILES["name"]}
        forced, _ = prompt_of(light_server, run, **body, tool_choice=named, max_output_tokens=9)
    validate(responses.Response, response)
    validate(responses.Response, forced)
    for event in events:
        validate(responses.ResponseStreamEvent, event)
    function, custom = response["output"][2:]
    assert (function["namespace"], function["name"]) == ("mcp__files__", "weather")
    assert (custom["type"], custom["input"], "namespace" in custom) == ("custom_tool_call", "a\nb", False)
    assert [tool["type"] for tool in response["tools"]] == ["namespace"]
    assert ("search" in prompt, "a+" in prompt, "Files." in prompt) == (False, True, True)
    assert OTHER_CALLS in echoed


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}, {"type": "shell"}]}, "tools.1: a tool of type shell"),
        ({"tools": [FILES, {"type": "function", "name": "mcp__files__patch"}]}, "both be called"),
        ({"tool_choice": {"type": "web_search_preview"}}, "only a function can be asked for"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tools"),
    ],
)
def test_tools_that_cannot_work_are_refused(light_server, model, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        light_server.openai.responses.create(model=model, input="hello", **fields)


def test_each_field_of_the_sdk_is_taken_but_those_that_would_change_the_reply():
    unknown = ResponseCreateParamsBase.__annotations__.keys() - ResponseBody.model_fields.keys()
    assert unknown == {"background_options", "conversation", "moderation", "prompt"}
    fields = chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    assert fields.keys() - ChatBody.model_fields.keys() == {
        "audio",
        "function_call",
        "functions",
        "moderation",
    }
