"""Reading replies with the real templates, whole and token by token."""

import pytest

from arbor.sampling.models.chat import Chat, Conversation, ToolCall
from arbor.sampling.models.replies import Reply, ReplyFormat, ReplyStream
from tests import tiny
from tests.servers import HELLO

TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}},
    }
]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
ADD = ToolCall("add", {"a": 1})
END = "<|im_end|>"


def chat_for(template):
    return Chat(tiny.make_tokenizer(tiny.trl_template(template) if template else tiny.CHATML), tiny.CONTEXT)


@pytest.mark.parametrize(
    ("template", "tools", "stop", "text", "expected"),
    [
        (None, [], (), f"héllo 日本 <think>{END}", Reply("héllo 日本 <think>")),
        (None, [], ("STOP", "never"), "a STO STOP", Reply("a STO ")),
        ("qwen3", [], (), f"<think>\nhm é\n</think>\n\nYes.{END}", Reply("Yes.", "\nhm é\n")),
        ("qwen3", [], (), "<think>\ncut off", Reply("", "\ncut off")),
        ("qwen3", [], (), f"<think>\nended{END}", Reply("", "\nended")),
        ("qwen3", [], ("Yes",), "<think>a</think>No. Yes", Reply("No. ", "a")),
        ("qwen3_thinking_2507", [], (), f"hm\n</think>\n\nYes.{END}", Reply("Yes.", "hm\n")),
        ("qwen3", TOOLS, (), f"<think>a</think>Ok.\n{CALL}\n{CALL}{END}", Reply("Ok.", "a", [ADD, ADD])),
        ("qwen3", [], (), CALL + END, Reply(CALL)),
        ("qwen3", TOOLS, (), "<think>a</think>Ok.\n" + CALL[:30], Reply("Ok.\n" + CALL[:30], "a")),
        ("qwen3", TOOLS, (), f"<tool_call>[1]</tool_call>{END}", Reply("<tool_call>[1]</tool_call>")),
        (
            "qwen3_coder",
            TOOLS,
            (),
            f"<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>{END}",
            Reply(tool_calls=[ADD]),
        ),
    ],
)
def test_a_reply_reads_the_same_whole_and_streamed(template, tools, stop, text, expected):
    chat = chat_for(template)
    format = ReplyFormat(chat, chat.prompt(Conversation(HELLO, tools)), stop, structured=True, tools=tools)
    tokens = chat.tokenizer.encode(text)
    assert format.read(tokens) == expected

    stream = ReplyStream(format)
    pieces = [stream.feed([token]) for token in tokens[:-1]]
    pieces.append(expected.after(stream.shown))
    assert "".join(piece.content for piece in pieces) == expected.content
    assert "".join(piece.reasoning for piece in pieces) == expected.reasoning
    if not tools:
        assert len(pieces[-1].content + pieces[-1].reasoning) <= 5, "the stream held too much back"


@pytest.mark.parametrize("text", ["hm\n</think>\n\nYes.", "cut off inside its reasoning"])
def test_posted_text_is_not_given_reasoning_tags(text):
    chat = chat_for("qwen3_thinking_2507")
    assert chat.tokenizer.decode(chat.completion(HELLO, text, reasoning="")) == text + END


def test_posted_reasoning_is_written_as_the_template_writes_it():
    chat = chat_for("qwen3")
    assert (
        chat.tokenizer.decode(chat.completion(HELLO, "Yes.", "hm")) == f"<think>\nhm\n</think>\n\nYes.{END}"
    )
