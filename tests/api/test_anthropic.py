"""Anthropic's route. tests/client/test_frameworks.py has its real SDK."""

import json
import re

import pytest

from arbor.api.anthropic.requests import MessagesBody
from tests import tiny
from tests.api.test_openai import ANSWER, CALLS, THOUGHT, TOOLS, WEATHER
from tests.servers import HELLO, ok

ANTHROPIC_TOOLS = [
    {"name": "weather", "input_schema": WEATHER["parameters"], "cache_control": {"type": "ephemeral"}}
]


@pytest.fixture(scope="module")
def ask(light_server, tmp_path_factory):
    stages = [[THOUGHT], [ANSWER], [CALLS]]
    model = tiny.make_scripted_model(tmp_path_factory.mktemp("claude"), stages, tiny.trl_template("qwen3"))
    defaults = {"model": model, "messages": HELLO, "max_tokens": 9, "thinking": {"type": "adaptive"}}
    return lambda route="messages", **body: light_server.http.post(route, json=defaults | body)


def test_a_stream_adds_up_to_the_whole_message(ask):
    whole = ok(ask(tools=ANTHROPIC_TOOLS))
    assert [block["type"] for block in whole["content"]] == ["thinking", "text", "tool_use", "tool_use"]
    assert [block["input"]["city"] for block in whole["content"][2:]] == ["Rome", "Oslo"]
    assert (whole["stop_reason"], whole["usage"]["output_tokens"]) == ("tool_use", 4)

    lines = ask(tools=ANTHROPIC_TOOLS, stream=True).text.split("\n")
    first, *middle, ending, last = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert (first["message"]["usage"]["input_tokens"], last) == (
        whole["usage"]["input_tokens"],
        {"type": "message_stop"},
    )
    assert (ending["delta"]["stop_reason"], ending["usage"]) == ("tool_use", whole["usage"])
    for index, block in enumerate(whole["content"]):
        start, *deltas, stop = (event for event in middle if event["index"] == index)
        assert (start["content_block"]["type"], stop["type"]) == (block["type"], "content_block_stop")
        key = "partial_json" if "input" in block else block["type"]
        written = "".join(event["delta"].get(key, "") for event in deltas)
        assert written == (json.dumps(block["input"]) if "input" in block else block[key])


def test_a_history_is_the_prompt_that_it_is_for_chat_completions(ask, light_server):
    reply = ok(ask(tools=ANTHROPIC_TOOLS))
    results = [
        {"type": "tool_result", "tool_use_id": use["id"], "content": "warm"} for use in reply["content"][2:]
    ]
    history = [
        *HELLO,
        {"role": "assistant", "content": reply["content"]},
        {"role": "user", "content": results},
    ]
    body = {
        "messages": history,
        "tools": ANTHROPIC_TOOLS,
        "system": [{"type": "text", "text": "Be brief."}],
    }
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    messages.append(ok(light_server.chat(reply["model"], tools=TOOLS))["choices"][0]["message"])
    messages += [{"role": "tool", "content": "warm"}] * 2
    expected = ok(light_server.chat(reply["model"], messages=messages, tools=TOOLS))["usage"]["prompt_tokens"]
    assert ok(ask(**body))["usage"]["input_tokens"] == expected
    assert ok(ask("messages/count_tokens", **body, max_tokens=None)) == {"input_tokens": expected}


def converted(**fields):
    body = MessagesBody.parse({"model": "m", "max_tokens": 1, "messages": HELLO} | fields).as_chat()
    return [message.plain() for message in body.messages], [tool.function.name for tool in body.tools]


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


def test_the_billing_line_is_dropped_and_blocks_do_not_run_together():
    billing = "x-anthropic-billing-header: cc_version=2.1.358.a1f; cch=0;"
    content = texts("Days: 1", "2 cities", " and more\n", "later")
    for system in (texts(billing, "Be brief."), f"{billing}\nBe brief."):
        messages, _ = converted(system=system, messages=[{"role": "user", "content": content}])
        assert [each["content"] for each in messages] == ["Be brief.", "Days: 1\n2 cities and more\nlater"]


def test_hosted_tools_are_left_out_and_deferred_ones_are_listed():
    def tool(name, **more):
        return {"name": name, "input_schema": {}, **more}

    def change(kind, **named):
        return {"type": f"tool_{kind}", "tool": named}

    hosted = [{"type": f"{name}_20260101", "name": name} for name in ("web_search", "tool_search_tool_regex")]
    tools = [*hosted, tool("deferred", defer_loading=True), tool("gone"), tool("back")]
    changes = [
        change("removal", name="gone"),
        change("removal", name="back"),
        change("addition", name="back"),
    ]
    changes.append(change("addition", definition=tool("new")))
    found = [
        {"type": "tool_reference", "tool_name": "deferred"},
        {"type": "document", "source": {"type": "text", "data": "A page."}},
        {"type": "image", "source": {"type": "base64", "data": ""}},
        {"type": "search_result", "title": "Title", "source": "url", "content": texts("A hit.")},
    ]
    history = [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]},
        {"role": "system", "content": changes},
    ]
    messages, names = converted(tools=tools, messages=history)
    assert names == ["deferred", "back", "new"]
    assert [each["content"] for each in messages] == [
        "The tool deferred is available.\nA page.\n"
        "[An image or a file, which this model cannot see]\nTitle\nurl\nA hit."
    ]


def test_an_overflow_has_the_words_on_which_agents_compact(ask):
    message = ask(messages=[{"role": "user", "content": "0" * 9000}]).json()["error"]["message"]
    assert re.match(
        r"prompt is too long: 9\d+ tokens > 8191 maximum.*maximum context length is 8192", message
    )


def test_stop_reasons_thinking_and_prefill(ask):
    assert ok(ask(max_tokens=1))["stop_reason"] == "max_tokens"
    stopped = ok(ask(stop_sequences=["never", "sunny"]))
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "sunny")
    assert stopped["content"][-1] == {"type": "text", "text": "It is "}
    thinking, without = (ok(ask(**body))["usage"]["input_tokens"] for body in ({}, {"thinking": None}))
    assert thinking < without
    prefilled = ok(ask(messages=[*HELLO, {"role": "assistant", "content": ANSWER}]))
    assert prefilled["content"] == [{"type": "text", "text": CALLS}]


@pytest.mark.parametrize(
    ("body", "status", "kind", "named"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"temperature": -1}, 400, "invalid_request_error", "temperature"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            400,
            "invalid_request_error",
            "image",
        ),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            400,
            "invalid_request_error",
            "tools.0: a tool of type bash_20250124",
        ),
        (
            {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "f"}},
            400,
            "invalid_request_error",
            "names f",
        ),
        ({"model": "/no/where"}, 404, "not_found_error", "/no/where"),
    ],
)
def test_errors_have_anthropics_shape(ask, body, status, kind, named):
    reply = ask(**body)
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (
        status,
        "error",
        kind,
    )
    assert named in reply.json()["error"]["message"]
