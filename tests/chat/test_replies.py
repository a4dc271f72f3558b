"""Reading replies as models really write them, whole and token by token, and writing posted ones."""

import functools
import json
import re

import hypothesis
import pytest
from hypothesis import strategies

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, ParsedToolCall, make_message
from arbor.chat.parsing import Reply
from arbor.chat.replies import ReplyFormat, ReplyStream
from arbor.chat.writing import reply_tokens
from arbor.errors import InvalidInput
from tests import tiny
from tests.servers import HELLO

TYPES = {"a": {"type": "integer"}, "text": {"type": "string"}, "either": {"type": ["string", "integer"]}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": TYPES}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
LLAMA_CALL = '{"name": "add", "parameters": {"a": 1}}'
ADD = ParsedToolCall("add", {"a": 1})
END = "<|im_end|>"
XML = "<tool_call>\n<function=add>\n{}</function>\n</tool_call>"
ANALYSIS, NEXT = "<|channel|>analysis<|message|>hm", "<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}'
# In the manner of Mistral's templates up to version 0.3, which trl does not ship.
CALLS_AS_AN_ARRAY = (
    "{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id|length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
    '{{ (c.function|tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}{% endfor %}]'
    "<|im_end|>{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>"
    "{% else %}[INST] {{ m.tool_call_id }} {{ m.content }}[/INST]{% endif %}{% endfor %}"
)


@functools.cache
def chat_for(template):
    own = {None: tiny.CHATML, "array": CALLS_AS_AN_ARRAY}
    return Chat(
        tiny.make_tokenizer(own[template]) if template in own else tiny.tokenizer_for(template), 2**16
    )


def read_both_ways(template, tools, stop, text):
    """Also gives the number of characters that a stream had to hold back."""
    chat, conversation = chat_for(template), Conversation(HELLO, tools)
    format = ReplyFormat(chat, chat.prompt(conversation), stop, conversation, tools)
    whole, stream = format.read(tokens := chat.tokenizer.encode(text)), ReplyStream(format)
    pieces = [stream.feed([token]) for token in tokens[:-1]]
    pieces.append(whole.after(stream.shown))
    assert "".join(piece.content for piece in pieces) == whole.content
    assert "".join(piece.reasoning for piece in pieces) == whole.reasoning
    return whole, len(pieces[-1].content + pieces[-1].reasoning)


@pytest.mark.parametrize(
    ("template", "stop", "text", "expected"),
    [
        (None, (), f"héllo 日本 <think>{END}", Reply("héllo 日本 <think>")),
        (None, ("STOP", "never"), "a STO STOP", Reply("a STO ")),
        ("qwen2_5", (), f"<think>a</think>b{END}", Reply("<think>a</think>b")),
        ("qwen3", (), f"<think>\nhm é\n</think>\n\n    Yes.{END}", Reply("    Yes.", "hm é")),
        ("qwen3", (), "<think>\ncut off", Reply("", "cut off")),
        ("qwen3", (), f"<think>\nended{END}", Reply("", "ended")),
        ("qwen3", (), f"Write <think> or </think>.{END}", Reply("Write <think> or </think>.")),
        ("qwen3", ("Yes",), "<think>a</think>No. Yes", Reply("No. ", "a")),
        ("qwen3", (), CALL + END, Reply(CALL)),
        ("qwen3_thinking_2507", (), f"hm\n</think>\n\nYes.{END}", Reply("Yes.", "hm")),
        ("nemotron_3_nano", (), "still thinking", Reply("", "still thinking")),
        ("glm4_7", (), "a long thought</think>Yes.<|user|>", Reply("Yes.", "a long thought")),
        ("gemma4_v2", (), "<|channel>thought\nhm\n<channel|>Yes.<turn|>", Reply("Yes.", "hm")),
        ("gptoss", (), "<|channel|>final <|constrain|>json<|message|>{}<|return|>", Reply("{}")),
        ("gptoss", (), "No channel at all<|return|>", Reply("No channel at all")),
        ("gptoss", (), "<|channel|>odd<|message|>a<|return|>", Reply("<|channel|>odd<|message|>a")),
        ("gptoss", (), f"{HARMONY_CALL}<|call|>", Reply(HARMONY_CALL)),
    ],
)
def test_without_tools_a_reply_reads_the_same_whole_and_streamed(template, stop, text, expected):
    reply, held_back = read_both_ways(template, [], stop, text)
    assert reply == expected
    assert held_back <= 5


def with_arguments(**arguments):
    return Reply(tool_calls=[ParsedToolCall("add", arguments)])


def parameters(**texts):
    return XML.format("".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items()))


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("qwen3", f"<think>a</think>Ok.\n{CALL}\n{CALL}{END}", Reply("Ok.", "a", [ADD, ADD])),
        ("qwen3", f"{CALL} and {CALL} Done.{END}", Reply(" and  Done.", "", [ADD, ADD])),
        ("qwen3", f"<think>Try {CALL}?</think>No.{END}", Reply("No.", f"Try {CALL}?")),
        ("qwen2_5", CALL.replace('{"a": 1}', "null"), with_arguments()),
        ("llama3_1", f"So {LLAMA_CALL} it is", Reply("So it is", "", [ADD])),
        ("llama3_1", f"{LLAMA_CALL}; {LLAMA_CALL}", Reply("", "", [ADD, ADD])),
        ("qwen3", f"<think>Never closed\n{CALL}{END}", Reply("", "Never closed", [ADD])),
        ("qwen3", '<tool_call>{"arguments":{"a":"1"},"name":"add"}' + END, with_arguments(a=1)),
        ("qwen3", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', with_arguments(a=1)),
        (
            "qwen3_coder",
            parameters(a=1, text=2, either="007") + END,
            with_arguments(a=1, text="2", either="007"),
        ),
        ("qwen3_coder", parameters(text=" </parameter>\n") + END, with_arguments(text=" </parameter>\n")),
        ("qwen3_coder", parameters(other="[True, 'x']") + END, with_arguments(other=[True, "x"])),
        ("llama3_1", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}<|eot_id|>', with_arguments(a=1)),
        ("gptoss", f"{ANALYSIS}{NEXT}{HARMONY_CALL}<|call|>", Reply("", "hm", [ADD])),
        ("gptoss", ' to=functions.add<|channel|>analysis<|message|>{"a": 1}<|call|>', with_arguments(a=1)),
        (
            "gptoss",
            f"{ANALYSIS}{NEXT}<|channel|>commentary<|message|>Adding.{NEXT}{HARMONY_CALL}<|call|>",
            Reply("Adding.", "hm", [ADD]),
        ),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[add(text='it's', a=1)]<|tool_call_end|>",
            with_arguments(text="it's", a=1),
        ),
        (
            "array",
            f"[TOOL_CALLS][{json.dumps(vars(ADD))}, {json.dumps(vars(ADD))}]{END}",
            Reply("", "", [ADD, ADD]),
        ),
    ],
)
def test_calls_are_read_in_the_spellings_that_models_use(template, text, expected):
    assert read_both_ways(template, TOOLS, (), text)[0] == expected


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", "Ok.\n" + CALL[:30]),
        ("qwen3", "<tool_call>[1]</tool_call>"),
        ("qwen3", CALL.replace("1", "1e999")),
        ("qwen3", CALL.replace("arguments", "parameters")),
        ("qwen3", CALL + CALL.replace("}}", "}")),
        ("qwen3_coder", XML.format("stray words\n")),
        ("qwen3_coder", XML.format("<parameter=a>\n1\n</parameter>\n" * 2)),
        ("glm4moe", "<tool_call>add\n<arg_key>a</arg_key>\n1\n</tool_call>"),
        ("llama3_1", '{"name": "Bob", "age": 7}'),
        ("llama3_1", 'The config is {"name": "resnet", "parameters": {"lr": 1}} as you asked'),
        ("qwen3_coder", XML.format("<parameter=text>\nx\n") + parameters(text="y")),
        ("lfm2_2_5", "First, add(a=1) by hand."),
        ("gptoss", '<|channel|>analysis to=browser.search code<|message|>{"q": 1}'),
        ("mistral_large_4", "[TOOL_CALLS]add[ARGS]{oops"),
    ],
)
def test_what_is_no_whole_call_stays_in_the_content(template, text):
    assert read_both_ways(template, TOOLS, (), text)[0] == Reply(text)


def test_calls_beyond_the_limit_stay_in_the_content():
    chat, conversation = chat_for("qwen2_5"), Conversation(HELLO, TOOLS)
    format = ReplyFormat(chat, chat.prompt(conversation), (), conversation, TOOLS, max_tool_calls=1)
    reply = format.read(chat.tokenizer.encode(CALL + CALL.replace("1", "2")))
    assert (reply.tool_calls, json.loads(reply.content)) == ([ADD], {"name": "add", "arguments": {"a": 2}})


@pytest.mark.parametrize(
    "template",
    [
        "qwen3",
        "qwen3_5_think",
        "llama3_1",
        "gptoss",
        "glm4_7",
        "gemma4",
        "deepseekv3",
        "mistral_large_4",
        "inkling",
    ],
)
@hypothesis.settings(max_examples=60, deadline=None, database=None, derandomize=True)
@hypothesis.given(data=strategies.data())
def test_no_word_vanishes_from_a_reply_whose_marks_are_in_disorder(template, data):
    chat = chat_for(template)
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": {"text": "WORD"}}}
    replies = [make_message("assistant", "WORD"), make_message("assistant", tool_calls=[call])]
    texts = [
        chat.vocabulary.text(reply_tokens(chat, Conversation(HELLO, TOOLS), each)[:-1]) for each in replies
    ]
    marks = vars(chat.layout.reasoning).values() if chat.layout.reasoning else []
    pieces = [*texts, *marks, *re.findall(r"<[^<>]*>|\w+|\W", "".join(texts)), " WORD ", "\n"]
    text = "".join(data.draw(strategies.lists(strategies.sampled_from(pieces), min_size=1, max_size=10)))
    assert repr(read_both_ways(template, TOOLS, (), text)[0]).count("WORD") == text.count("WORD")


def test_a_prefilled_reply_goes_on_in_the_part_that_it_has_reached():
    chat = chat_for("lfm2_2_5")
    for begun, expected in [("<think>so", Reply("Yes", " far")), ("So", Reply(" far</think>Yes"))]:
        conversation = Conversation([*HELLO, make_message("assistant", begun)], prefilled=True)
        format = ReplyFormat(chat, chat.prompt(conversation), (), conversation)
        assert format.read(chat.tokenizer.encode(" far</think>Yes")) == expected


@pytest.mark.parametrize(
    ("template", "content", "reasoning", "expected"),
    [
        (None, " a\n", "", f" a\n{END}"),
        ("qwen3", "Yes.", "hm", f"<think>\nhm\n</think>\n\nYes.{END}"),
        ("qwen3_thinking_2507", "hm\n</think>\n\nYes.", "", f"hm\n</think>\n\nYes.{END}"),
        ("qwen3_thinking_2507", "Yes.", "", f"\n</think>\n\nYes.{END}"),
        ("gptoss", "Yes.", "", "<|channel|>final<|message|>Yes.<|return|>"),
        ("glm4_7", "Yes.", "", "</think>Yes.<|user|>"),
        ("mistral", "Yes.", "", " Yes.</s>"),
        ("mistral_large_4", "", "", "</s>"),
    ],
)
def test_posted_text_is_written_as_the_template_writes_it(template, content, reasoning, expected):
    chat, reply = chat_for(template), make_message("assistant", content, reasoning_content=reasoning)
    assert chat.tokenizer.decode(reply_tokens(chat, Conversation(HELLO), reply)) == expected


def history(**parts):
    call = {"id": "call_from_arbor", "type": "function", "function": vars(ADD)}
    reply = make_message("assistant", **{"tool_calls": [call]} | parts)
    return [*HELLO, reply, make_message("tool", "RESULT", tool_call_id=call["id"])]


@pytest.mark.parametrize("template", ["llama3_1", "gptoss", "array", "deepseekv3", "mistral_large_4"])
def test_whatever_a_model_can_reply_can_be_sent_back(template):
    messages = history(content="CONTENT", reasoning_content="THOUGHT")
    text = chat_for(template).prompt_text(Conversation(messages, TOOLS))
    assert re.search(r'CONTENT.*"a": 1.*RESULT', text, re.DOTALL)


@pytest.mark.parametrize(
    ("template", "messages", "lacking"),
    [
        ("smollm2", history(), "tool calls"),
        ("gemma3", history(), "tool calls"),
        ("phi3", history()[::2], "tool results"),
        ("gptoss", history(tool_calls=history()[1]["tool_calls"] * 2), "several tool calls"),
        ("gemma", [make_message("system", "First"), *HELLO], "a system message"),
    ],
)
def test_a_message_that_the_template_would_drop_is_refused(template, messages, lacking):
    with pytest.raises(InvalidInput, match=f"cannot write {lacking}"):
        chat_for(template).prompt(Conversation(messages))


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_6", "gptoss", "gemma3", "mistral", "qwen3"])
def test_system_and_user_messages_may_stand_where_coding_agents_put_them(template):
    roles = ["developer", "developer", "user", "user", "system", "assistant", "system", "user"]
    messages = [make_message(role, f"WORD{number}") for number, role in enumerate(roles)]
    text = chat_for(template).prompt_text(Conversation(messages))
    assert sorted(re.findall(r"WORD\d", text)) == [each["content"] for each in messages]


def test_a_reminder_after_a_tools_result_keeps_the_reasoning_of_the_loop():
    messages = [*history(reasoning_content="THOUGHT"), make_message("system", "REMINDER")]
    text = chat_for("qwen3_5_think").prompt_text(Conversation(messages, TOOLS))
    assert re.search("THOUGHT.*RESULT.*REMINDER", text, re.DOTALL)


def test_results_reach_the_model_in_the_order_of_their_calls():
    calls = [{"id": name, "type": "function", "function": vars(ADD)} for name in "abc"]
    results = [
        make_message("tool", "THIRD", tool_call_id="c"),
        make_message("tool", "FIRST", tool_call_id="a"),
    ]
    messages = [*HELLO, make_message("assistant", tool_calls=calls), *results, make_message("tool", "SECOND")]
    assert re.search("(?s)FIRST.*SECOND.*THIRD", chat_for("qwen3").prompt_text(Conversation(messages, TOOLS)))


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        ("gemma4", "<|tool_call>call:add{"),
        ("gptoss", "<|channel|>commentary to=functions.add"),
        ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter="),
    ],
)
def test_a_call_that_dissolves_into_spaces_is_content(template, opening):
    """With patterns that backtrack, this takes hours."""
    assert read_both_ways(template, TOOLS, (), text := opening + " " * 20_000 + "}")[0] == Reply(text)


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v10"])
def test_results_without_ids_belong_to_the_calls_in_order(template):
    calls = [{"id": "", "type": "function", "function": {"name": name, "arguments": {}}} for name in "fg"]
    messages = [
        *HELLO,
        make_message("assistant", tool_calls=calls),
        make_message("tool", "1"),
        make_message("tool", "2"),
    ]
    text = chat_for(template).prompt_text(Conversation(messages))
    assert re.findall(r"response:(\w+)\D*(\d)", text) == [("f", "1"), ("g", "2")]
