import pytest

from arbor.algorithms.rollouts import SampledTurn
from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, make_message
from arbor.chat.dialogue import exchanges_of
from arbor.chat.hints import hinted_turns
from arbor.protocol.messages import Turn
from tests import tiny

SYSTEM, EARLIER = (
    make_message("system", "Be brief."),
    [make_message("user", "Hi"), make_message("assistant", "Hello")],
)


def with_hint(chat, *prompts):
    samples = [
        SampledTurn(Turn.of(chat.prompt(prompt), [40, 41], 0.7), "stop", exchange=exchange)
        for prompt in prompts
        for exchange in exchanges_of(prompt, [make_message("assistant")])
    ]
    turns = hinted_turns(chat, samples, "Say 4.")
    assert all(turn.completion.tolist() == [40, 41] and turn.temperature == 0.7 for turn in turns)
    return [chat.vocabulary.text(turn.prompt) for turn in turns]


def as_text(chat, *messages):
    return chat.vocabulary.text(chat.prompt(Conversation(list(messages))))


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gemma3", "gptoss", "glm4moe", "deepseekv3", None])
def test_a_hint_is_as_if_it_ended_the_users_last_message(template):
    chat = Chat(tiny.tokenizer_for(template) if template else tiny.sentencepiece_tokenizer(), 4096)
    question = "Combien font 2 + 2, 你好?"
    expected = as_text(chat, *EARLIER, make_message("user", f"{question}\n\nSay 4."))
    assert with_hint(chat, Conversation([*EARLIER, make_message("user", question)])) == [expected]


def test_later_turns_of_a_conversation_have_it_in_the_same_place_and_another_conversation_in_its_own():
    chat, hinted = Chat(tiny.make_tokenizer(), 4096), make_message("user", "Hi\n\nSay 4.")
    conversations = (
        [SYSTEM, EARLIER[0]],
        [SYSTEM, *EARLIER, make_message("user", "More")],
        [make_message("user", "Other")],
    )
    assert with_hint(chat, *map(Conversation, conversations)) == [
        as_text(chat, SYSTEM, hinted),
        as_text(chat, SYSTEM, hinted, EARLIER[1], make_message("user", "More")),
        as_text(chat, make_message("user", "Other\n\nSay 4.")),
    ]


def test_it_precedes_a_prompt_that_is_plain_text():
    assert with_hint(Chat(tiny.make_tokenizer(), 4096), "2 + 2 =") == ["Say 4.\n\n2 + 2 ="]
    (text,) = with_hint(Chat(tiny.sentencepiece_tokenizer(), 4096), "2 + 2 =")
    assert text.split() == ["<s>", "Say", "4.", "2", "+", "2", "="]
