"""Training files as people save them, and turning their replies into tokens."""

import json
import re

import pytest

from arbor.api.fine_tuning.lines import read_lines
from arbor.chat.chat import Chat
from arbor.chat.writing import reply_tokens
from arbor.errors import InvalidInput
from tests import tiny
from tests.jobs import chat, demonstrations, jsonl, preferences

# U+2028 and U+0085 end a line for str.splitlines, but not in JSONL.
CLEAN = jsonl([*demonstrations(2), {"messages": chat("你好\u2028\x85", "مرحبا 🙂")}])
GOOD = json.dumps(demonstrations(1)[0])
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def turns_in(content, method=None):
    return [line.turns for line in read_lines("data.jsonl", content, method)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip("\n").encode(),
        ("\n \t\n" + CLEAN.replace("\n", "  \n\r\n")).encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "no-last-newline", "blank-lines", "joined-files"],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    assert turns_in(content) == turns_in(CLEAN.encode())
    assert turns_in(content)[-1][0][0].messages == chat("你好\u2028\x85")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-1], "not valid JSON"),
        (GOOD + ",", "Extra data at column"),
        (f"[{GOOD}]", "not a JSON object"),
        pytest.param("[" * 100_000, "cannot be read", id="deep"),
        ('{"prompt": "a", "response": "b"}', 'must have "messages", .*its keys are prompt, response'),
        ({"messages": chat("only a question")}, "no assistant's message to train on"),
        ({"messages": chat("", "first")[1:]}, "no prompt before it"),
        ({"messages": chat("question", "")}, "messages.1: an assistant's message needs content"),
        ({"messages": chat(None, "answer")}, "messages.0: it has no content"),
        ({"messages": [{"role": "human", "content": "a"}]}, "messages.0.role"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 2}]}, "messages.1.weight"),
        (
            {"messages": [*chat("a"), {"role": "assistant", "content": "b", "wieght": 0}]},
            "wieght: unknown key",
        ),
        ({"messages": chat("\ud800", "b")}, "messages.0.content"),
        (preferences(1)[0], "for the method dpo, not for supervised"),
    ],
)
def test_a_bad_line_is_refused_with_its_number_and_the_cause(line, cause):
    with pytest.raises(InvalidInput, match=rf"data\.jsonl, line 3: .*{cause}"):
        turns_in(f"{GOOD}\r\n\r\n{line if isinstance(line, str) else json.dumps(line)}\n{GOOD}".encode())


def test_another_encoding_an_empty_file_and_a_bad_pair_are_refused():
    with pytest.raises(InvalidInput, match=r"line 2: it is not utf-8 text; save it as UTF-8"):
        turns_in(jsonl([*demonstrations(1), *demonstrations(1, "café")]).encode("cp1252"))
    with pytest.raises(InvalidInput, match="has no examples"):
        turns_in(b"\xef\xbb\xbf\n\n")
    with pytest.raises(InvalidInput, match="line 1: each output must be an assistant's"):
        turns_in(jsonl([preferences(1)[0] | {"preferred_output": chat("a user's")}]).encode())


def trained_texts(template, line):
    speaker = Chat(tiny.make_tokenizer(template), 4096)
    return [
        speaker.tokenizer.decode(reply_tokens(speaker, *turn)) for turn in turns_in(jsonl([line]).encode())[0]
    ]


def test_each_reply_is_written_as_the_template_writes_a_last_turn():
    messages = [
        *chat("Weather?"),
        {
            "role": "assistant",
            "content": None,
            "refusal": None,
            "reasoning_content": "Look",
            "tool_calls": [CALL],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Sun"},
        {"role": "assistant", "content": "Skipped", "weight": 0},
        *chat("Thanks", "Welcome"),
    ]
    assert trained_texts(tiny.trl_template("qwen3"), {"id": 7, "messages": messages, "tools": [TOOL]}) == [
        '<think>\nLook\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n'
        "</tool_call><|im_end|>",
        "<think>\n\n</think>\n\nWelcome<|im_end|>",
    ]
    with pytest.raises(InvalidInput, match="cannot write tool calls"):
        trained_texts(tiny.CHATML, {"messages": messages})


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3", "deepseekv3_v2", "glm4_7", "qwen3"])
@pytest.mark.parametrize(
    "reply",
    [{"content": "<think>WHY</think>ANSWER"}, {"content": "ANSWER"}],
    ids=["with-reasoning", "without"],
)
def test_reasoning_is_kept_and_its_block_opens_and_closes_once(name, reply):
    speaker = Chat(tiny.make_tokenizer(tiny.trl_template(name)), 4096)
    conversation, message = turns_in(
        jsonl([{"messages": [*chat("Why?"), {"role": "assistant"} | reply]}]).encode()
    )[0][0]
    text = speaker.tokenizer.decode(
        speaker.prompt(conversation) + reply_tokens(speaker, conversation, message)
    )
    reasoning = "WHY" if "WHY" in reply["content"] else ""
    if (name, reasoning) == ("deepseekv3_v2", ""):  # Its prompt opens no block.
        assert "<｜Assistant｜>ANSWER" in text  # noqa: RUF001
        return
    assert re.search(rf"Why\?[^W]*<think>\s*{reasoning}\s*</think>\s*ANSWER", text)
    assert text.count("<think>") == text.count("</think>") == 1


QUESTION, ANSWER, OTHER = *chat("Why?", "So."), {"role": "assistant", "content": "No."}
SYSTEM = {"role": "system", "content": "Be brief."}
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
CALLING = [
    QUESTION,
    {"role": "assistant", "tool_calls": [CALL | {"id": ""}]},
    {"role": "tool", "content": "Sun"},
]


def turns_of(line, method=None):
    return turns_in(jsonl([line]).encode(), method)[0]


@pytest.mark.parametrize(
    ("line", "same"),
    [
        ({"prompt": [QUESTION], "completion": [ANSWER]}, {}),
        ({"prompt": [QUESTION], "completion": "So."}, {}),
        ({"prompt": "Why?", "completion": [QUESTION, ANSWER]}, {}),
        ({"prompt": "Why?", "messages": [QUESTION, ANSWER], "text": "..."}, {}),
        ({"conversations": SHAREGPT, "id": 1, "system": "", "tools": ""}, {}),
        ({"conversation": [QUESTION, ANSWER]}, {}),
        (
            {"system": "Be brief.", "prompt": "Why?", "completion": "So."},
            {"messages": [SYSTEM, QUESTION, ANSWER]},
        ),
        (
            {"prompt": [SYSTEM, QUESTION], "completion": [QUESTION, ANSWER]},
            {"messages": [SYSTEM, QUESTION, ANSWER]},
        ),
        ({"instruction": "A", "context": "B", "output": "C"}, {"messages": chat("A\n\nB", "C")}),
        ({"instruction": "Why?", "input": "", "output": "So.", "text": "### Instruction: ..."}, {}),
        ({"conversations": SHAREGPT, "system": "Be brief."}, {"messages": [SYSTEM, QUESTION, ANSWER]}),
        (
            {"instruction": "A", "input": "B", "output": "C", "history": [["x", "y"]]},
            {"messages": chat("x", "y", "A\n\nB", "C")},
        ),
        (
            {"prompt": [QUESTION, OTHER, QUESTION], "completion": [ANSWER]},
            {"messages": [QUESTION, OTHER | {"weight": 0}, QUESTION, ANSWER]},
        ),
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Rome"}}'},
                    {"from": "observation", "value": "Sun"},
                    SHAREGPT[1],
                ],
                "tools": json.dumps([TOOL["function"]]),
            },
            {"messages": [*CALLING, ANSWER], "tools": [TOOL]},
        ),
    ],
)
def test_a_demonstration_in_another_shape_trains_the_same(line, same):
    assert turns_of(line) == turns_of(same or {"messages": [QUESTION, ANSWER]})


@pytest.mark.parametrize(
    "line",
    [
        {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [OTHER]},
        {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, OTHER]},
        {
            "prompt": "Why?",
            "chosen": [QUESTION, ANSWER],
            "rejected": [QUESTION, OTHER],
            "messages": [QUESTION, ANSWER],
        },
        {"prompt": [QUESTION], "chosen": "So.", "rejected": "No."},
        {"instruction": "Why?", "chosen": "So.", "rejected": "No."},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "No."}},
    ],
)
def test_a_preference_in_another_shape_trains_the_same(line):
    same = {"input": {"messages": [QUESTION]}, "preferred_output": [ANSWER], "non_preferred_output": [OTHER]}
    assert turns_of(line) == turns_of(line, "dpo") == turns_of(same)


def test_a_pairs_system_message_is_kept():
    whole = {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, OTHER]}
    texts = {"system": "Be brief.", "prompt": "Why?", "chosen": "So.", "rejected": "No."}
    for line in (whole | {"prompt": [SYSTEM, QUESTION]}, texts):
        assert [asked.messages for asked, _ in turns_of(line)] == [[SYSTEM, QUESTION]] * 2


def test_text_stays_text():
    assert turns_of({"chosen": "天是蓝的", "rejected": "天是绿的"}) == [("天是", "蓝的"), ("天是", "绿的")]
    assert turns_of({"text": "All of it"}) == [("", "All of it")]
    assert turns_of({"prompt": "The sky is", "completion": " blue."}) == [("The sky is", " blue.")]
    pair = [("The sky is", " green."), ("The sky is", " grey.")]
    assert turns_of({"prompt": "The sky is", "chosen": " green.", "rejected": " grey."}) == pair
    assert turns_of({"chosen": "The sky is green.", "rejected": "The sky is grey."}) == pair


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "unpaired preferences"),
        ({"prompt": "a", "completion": "b", "label": 0}, "unpaired preferences"),
        *(
            (
                {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
                | rating,
                "--logs",
            )
            for rating in (
                {"label": False},
                {"label": 0},
                {"label": "Thumbs-Down"},
                {"reward": "0.0"},
                {"reward": 0},
                {"reward": -0.5},
            )
        ),
        ({"instruction": "a", "output": "b", "kto_tag": False}, "unpaired preferences"),
        ({"instruction": "Summarise", "text": "A document", "output": "b"}, 'rename that to "input"'),
        ({"prompt": "a", "completions": ["b"], "labels": [True]}, "its keys are prompt, completions"),
        ({"prompt": "Why?", "text": "So."}, "its keys are prompt, text"),
        ({"prompt": "a", "completion": 5}, "content"),
        ({"prompt": "a", "completion": ""}, "completions.0"),
        ({"messages": [QUESTION, ANSWER], "images": ["a.png"]}, "only text"),
        ({"conversations": [{"from": "narrator", "value": "a"}, *SHAREGPT]}, "messages.0.role"),
        ({"conversations": SHAREGPT, "tools": "[{"}, "tools: it is not valid JSON"),
        ({"question": "Why?", "chosen": "It is so.", "rejected": "It is not."}, 'if "question" is that'),
        ({"conversations": [{"from": "function_call", "value": "{"}], "chosen": "a"}, "not valid JSON"),
        ({"chosen": "So.", "rejected": "No."}, "do not begin alike"),
        (
            {"prompt": [QUESTION], "chosen": [ANSWER, QUESTION, ANSWER], "rejected": [OTHER]},
            "last message alone",
        ),
    ],
)
def test_a_shape_that_would_train_the_wrong_thing_is_refused(line, cause):
    with pytest.raises(InvalidInput, match=f"line 1: .*{cause}"):
        turns_of(line)


def test_one_array_reads_as_its_lines_do():
    text = "\r\n" + json.dumps(demonstrations(3), indent=2).replace("\n", "\r\n")
    assert turns_in(text.encode("utf-8-sig")) == turns_in(jsonl(demonstrations(3)).encode())
    with pytest.raises(InvalidInput, match="item 2: it is not a JSON object"):
        turns_in(f"[{GOOD}, 5]".encode())
    with pytest.raises(InvalidInput, match="line 3: it is not valid JSON"):
        turns_in(f"[\n{GOOD}\n{GOOD}]".encode())


def test_a_line_can_turn_reasoning_on():
    line = {"messages": [QUESTION, ANSWER | {"reasoning_content": "Hm"}]}
    template = tiny.trl_template("qwen3_5_nothink")
    with pytest.raises(InvalidInput, match="chat_template_kwargs"):
        trained_texts(template, line)
    line |= {"chat_template_kwargs": {"enable_thinking": True}}
    assert trained_texts(template, line) == ["Hm\n</think>\n\nSo.<|im_end|>"]
