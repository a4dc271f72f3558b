"""Every chat template that trl ships, against transformers' own rendering of it."""

import contextlib
import functools
import itertools
import json
import re

import pytest

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, ParsedToolCall, make_message
from arbor.chat.parsing import Reply
from arbor.chat.replies import ReplyFormat, ReplyStream
from arbor.chat.writing import reply_tokens
from arbor.errors import InvalidInput
from tests import tiny

TYPES = {"city": "string", "code": "string", "days": "integer", "hot": "boolean", "near": "array"}
SCHEMA = {"type": "object", "properties": {k: {"type": v, "description": k} for k, v in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": SCHEMA}}
    for name in ("forecast", "get-time")
]


def call(number, **arguments):
    function = {"name": TOOLS[number]["function"]["name"], "arguments": arguments}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


FIRST = call(0, city="São Paulo, (BR)", code="007", days=3, hot=False, near=["Osasco", {"km": 1.5}])
SECOND = call(1, city="Zanzibar")
ASK = make_message("user", "Whither?")
RESULTS = [make_message("tool", "Drizzle", tool_call_id=FIRST["id"], name="forecast")]
HISTORY = [ASK, make_message("assistant", tool_calls=[FIRST]), *RESULTS]
ANSWER, THOUGHT = "Héllo, world(x=1).\nIt rains.", "Pondering\n\nmore"

# The messages before a reply, and the reply.
CASES = {
    "plain": ([ASK], make_message("assistant", ANSWER)),
    "system": ([make_message("system", "Brevity"), ASK], make_message("assistant", ANSWER)),
    "second turn": (
        [ASK, make_message("assistant", "Yonder"), make_message("user", "Wherefore?")],
        make_message("assistant", ANSWER),
    ),
    "reasoning": ([ASK], make_message("assistant", ANSWER, reasoning_content=THOUGHT)),
    "one call": ([ASK], make_message("assistant", tool_calls=[FIRST])),
    "two calls": ([ASK], make_message("assistant", tool_calls=[FIRST, SECOND])),
    "reasoning and a call": (
        [ASK],
        make_message("assistant", reasoning_content=THOUGHT, tool_calls=[SECOND]),
    ),
    "content and a call": ([ASK], make_message("assistant", "Checking.", tool_calls=[SECOND])),
    "tool results": (HISTORY, make_message("assistant", ANSWER)),
    "a call after results": (HISTORY, make_message("assistant", tool_calls=[SECOND])),
}
# Here a template writes a last turn in a way that its own prompt and format rule out.
MISWRITTEN = {
    "deepseekv3": ["a call after results"],  # It leaves out the tag that opens the calls.
    "diffusion_gemma": ["tool results", "a call after results"],  # It opens the model's turn a second time.
}
WORDS = [
    "Whither",
    "Brevity",
    "Yonder",
    "Wherefore",
    "rains",
    "Pondering",
    "Osasco",
    "Zanzibar",
    "Checking",
    "Drizzle",
]


def in_form(message, thinking, text_arguments, parts):
    message = json.loads(json.dumps(message))
    if thinking and "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    for each in message.get("tool_calls", []) if text_arguments else []:
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"], ensure_ascii=False)
    return message | ({"content": [{"type": "text", "text": message["content"]}]} if parts else {})


def with_tools_listed(tokenizer, messages, tools):
    """Arbor lists them in a system message for a template that leaves them out."""
    if not tools or re.search(r"\btools\b", tokenizer.chat_template):
        return messages
    listed = "\n".join(json.dumps(tool["function"]) for tool in tools)
    return [make_message("system", f"You can call these tools:\n{listed}"), *messages]


def by_transformers(tokenizer, messages, needed=None, **options):
    """The text for the first form of the messages of which the template loses no word, or None."""
    wanted = [word for word in WORDS if word in json.dumps(needed or messages)]
    messages = with_tools_listed(tokenizer, messages, options.get("tools"))
    for form in sorted(itertools.product([0, 1], repeat=3), key=sum):
        with contextlib.suppress(Exception):
            formed = [in_form(message, *form) for message in messages]
            text = tokenizer.apply_chat_template(formed, tokenize=False, **options)
            if all(word in text for word in wanted):
                return text
    return None


def check_refusal(message, prompt, whole):
    assert re.search("tool calls|reasoning|system message|single tool-calls", message)
    if "turns it off" in message:
        assert re.search(r"(</think>|<channel\|>)\s*$", prompt)
    else:
        assert whole is None, message


def check_written(text, end, prompt, as_last, as_earlier, reasoning):
    """`as_last` and `as_earlier` are the template's text without and with a message after the reply."""
    if not (as_last.startswith(prompt) and reasoning in as_last):
        # The template drops the reasoning, or the block that its prompt opens. The rest must be its own.
        answer = re.split(r"</think>\n*|<channel\|>|<\|start\|>assistant", text + end)[-1]
        assert answer in as_last or answer in as_earlier
    elif as_last == prompt + text:  # The next message ends the turn.
        assert text.rstrip()[-9:] + end in as_earlier
    else:
        assert as_last.startswith(prompt + text + end)


def check(chat, before, reply, enable_thinking, is_miswritten):
    tools = TOOLS if "tool_calls" in json.dumps([before, reply]) else []
    conversation, tokenizer = (
        Conversation(before, tools, {"enable_thinking": enable_thinking}),
        chat.tokenizer,
    )
    rendered = functools.partial(
        by_transformers, tokenizer, tools=tools or None, enable_thinking=enable_thinking
    )
    expected = rendered(before, add_generation_prompt=True)
    try:
        prompt, tokens = chat.prompt(conversation), reply_tokens(chat, conversation, reply)
    except InvalidInput as error:
        return check_refusal(str(error), expected, rendered([*before, reply]))
    assert prompt == tokenizer.encode(expected, add_special_tokens=False)

    text, end = tokenizer.decode(tokens[:-1]), tokenizer.decode(tokens[-1:])
    following = RESULTS if "tool_calls" in reply else [make_message("user", "Thanks")]
    wholes = [
        rendered([*before, reply, *more], [reply | {"reasoning_content": ""}]) for more in ([], following)
    ]
    if not is_miswritten:
        check_written(text, end, expected, *wholes, reply.get("reasoning_content", ""))
    assert [token in chat.end_tokens for token in tokens] == [False] * (len(tokens) - 1) + [True]

    calls = [ParsedToolCall(**each["function"]) for each in reply.get("tool_calls", [])]
    meant = Reply(reply["content"], reply.get("reasoning_content", ""), calls)
    if calls and "<|channel|>analysis" in text:  # gpt-oss writes the content before a call as reasoning.
        meant = Reply("", meant.content + meant.reasoning, calls)
    format = ReplyFormat(chat, prompt, (), conversation, tools)
    assert format.read(tokens) == meant
    stream = ReplyStream(format)
    for token in tokens:
        stream.feed([token])
    assert meant.reasoning.startswith(stream.shown.reasoning)
    assert meant.content.startswith(stream.shown.content)
    assert calls or len(stream.shown.content) >= len(meant.content) - 8, "the stream held too much back"
    return None


@pytest.mark.parametrize("template", tiny.trl_template_names())
def test_prompts_and_replies_are_the_templates_own_and_read_back_or_are_refused_by_name(template):
    chat = Chat(tiny.tokenizer_for(template), 2**16)
    for (name, case), enable_thinking in itertools.product(CASES.items(), [True, False]):
        try:
            check(
                chat, *case, enable_thinking, name in MISWRITTEN.get(template.removesuffix("_training"), ())
            )
        except AssertionError as error:
            error.add_note(f"{name}, {enable_thinking=}")
            raise


def result(number, text):
    return make_message("tool", text, tool_call_id=call(number)["id"], name="forecast")


ROUND = [ASK, make_message("assistant", "word1", tool_calls=[call(0, city="word2")]), result(0, "word3")]
NEXT_ROUND = [make_message("assistant", "word4", tool_calls=[call(1, city="word5")]), result(1, "word6")]
HISTORIES = [
    [ASK],
    ROUND,
    ROUND + NEXT_ROUND,
    [*ROUND, make_message("assistant", "word4"), make_message("user", "word5")],
]


@pytest.mark.parametrize("template", tiny.trl_template_names())
def test_the_model_sees_all_that_was_sent_or_the_request_is_refused(template):
    chat = Chat(tiny.tokenizer_for(template), 2**16)
    for messages in HISTORIES if chat.layout.calls else []:
        try:
            text = chat.prompt_text(Conversation(messages, TOOLS))
        except InvalidInput as error:
            assert "cannot write" in str(error)  # noqa: PT017
            continue
        assert [
            word for word in ["Looks.", *re.findall(r"word\d", json.dumps(messages))] if word not in text
        ] == []


def test_after_content_beside_a_call_gemma_4_is_still_in_its_turn():
    chat = Chat(tiny.tokenizer_for("gemma4"), 2**16)
    silent = [ASK, ROUND[1] | {"content": ""}, ROUND[2]]
    endings = {chat.prompt_text(Conversation(each, TOOLS)).partition("word3")[2] for each in (ROUND, silent)}
    assert len(endings) == 1
