"""Reading stored turns as a conversation, under each chat template."""

import pytest

from arbor.algorithms.rollouts import Sample
from arbor.errors import InvalidInput
from arbor.protocol.messages import Turn
from arbor.runs.grpo.transcripts import Form, described_turns
from arbor.sampling.models.conversation import Conversation, said
from arbor.sampling.models.writing import reply_tokens
from tests import tiny
from tests.sampling.models.test_replies import chat_for
from tests.sampling.models.test_templates import TOOLS, call

AS_MESSAGES = Form(new_only=True, as_messages=True)
SYSTEM, ASK, THANK = said("system", "Be brief."), said("user", "Whither?"), said("user", "Thanks!")


def sample_of(chat, messages, reply, tools=()):
    thinking = dict.fromkeys(["enable_thinking", "thinking"], "reasoning_content" in reply)
    conversation = Conversation(messages, list(tools), thinking)
    return Sample(Turn.of(chat.prompt(conversation), reply_tokens(chat, conversation, reply)), "stop")


def turns_of(chat, messages, tools=()):
    """Each reply in the conversation is a turn."""
    samples = [
        sample_of(chat, messages[:place], message, tools)
        for place, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    return described_turns(samples, chat, AS_MESSAGES)


def result(number, text):
    return said("tool", text, tool_call_id=call(number)["id"], name="forecast")


@pytest.mark.parametrize("template", [None, *tiny.trl_template_names()])
def test_each_turn_has_its_new_messages_and_its_reply_in_parts(template):
    chat = chat_for(template)
    thought = {"reasoning_content": "Hm."} if chat.layout.reasoning else {}
    plain = [ASK, said("assistant", "North.", **thought), THANK, said("assistant", "Welcome.", **thought)]
    first, second = turns_of(chat, plain)
    assert (first["messages"][-1], first["continues"], first["reply"]["content"]) == (ASK, None, "North.")
    assert (second["messages"], second["continues"], second["reply"]["content"]) == ([THANK], 0, "Welcome.")
    assert second["reply"].get("reasoning") == ("Hm." if "Hm." in second["completion"] else None)
    # The first DeepSeek-V3 template runs a second round of calls on from the result before it.
    if not chat.layout.calls or template in ("deepseekv3", "deepseekv3_training"):
        return

    calls = [said("assistant", tool_calls=[call(number, city="Oslo")], **thought) for number in range(2)]
    agent = [SYSTEM, ASK, calls[0], result(0, "Drizzle"), calls[1], result(1, "Sleet"), *plain[1:]]
    turns = turns_of(chat, agent, TOOLS)
    assert "Be brief." in "".join(each["content"] for each in turns[0]["messages"])
    assert [turn["continues"] for turn in turns] == [None, 0, 1, 2]
    for turn, text in zip(turns[1:3], ("Drizzle", "Sleet"), strict=True):
        (message,) = turn["messages"]
        assert (message["role"], message["content"].strip('"')) == ("tool", text)  # Some write it as JSON.
    assert turns[3]["messages"] == [THANK]
    assert turns[1]["reply"]["tool_calls"] == [{"name": "get-time", "arguments": {"city": "Oslo"}}]
    assert turns[1]["reply"]["content"] == ""

    both = said("assistant", tool_calls=[call(0, city="Oslo"), call(1, city="Rome")], **thought)
    try:
        _, after = turns_of(chat, [ASK, both, result(0, "Drizzle"), result(1, "Sun"), plain[1]], TOOLS)
    except InvalidInput:
        assert chat.layout.calls.between is None
    else:
        texts = [(each["role"], each["content"].strip('"')) for each in after["messages"]]
        assert texts == [("tool", "Drizzle"), ("tool", "Sun")] or chat.layout.calls.between is None


def test_a_side_conversation_is_told_apart_and_the_main_one_goes_on_after_it():
    chat, reply = chat_for("qwen3"), said("assistant", "North.")
    prompts = [
        [SYSTEM, ASK],
        [SYSTEM, said("user", "Sum it up.")],
        [SYSTEM, ASK, reply, THANK],
        [SYSTEM, ASK],
    ]
    turns = described_turns([sample_of(chat, each, reply) for each in prompts], chat, AS_MESSAGES)
    assert [(turn["continues"], turn["messages"]) for turn in turns] == [
        (None, [SYSTEM, ASK]),
        (None, prompts[1][1:]),
        (0, [THANK]),
        (None, []),
    ]


def test_examples_in_the_first_prompt_are_shown_and_plain_text_stays_as_it_is():
    chat, example = chat_for("qwen3"), said("assistant", "South.")
    (turn,) = described_turns([sample_of(chat, [ASK, example, THANK], example)], chat, AS_MESSAGES)
    assert turn["messages"] == [ASK, example, THANK]

    texts = [("1, 2,", " 3"), ("1, 2, 3;", " 4")]
    samples = [Sample(Turn.of(*map(chat.vocabulary.encode, pair)), "length") for pair in texts]
    assert [(turn["messages"], turn["reply"]) for turn in described_turns(samples, chat, AS_MESSAGES)] == [
        ([said("prompt", "1, 2,")], said("assistant", " 3")),
        ([said("prompt", ";")], said("assistant", " 4")),
    ]
