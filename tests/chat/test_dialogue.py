"""Reading stored turns as a conversation."""

from msgspec.structs import replace

from arbor.algorithms.rollouts import SampledTurn
from arbor.chat.conversation import Conversation, make_message
from arbor.chat.dialogue import exchanges_of
from arbor.chat.writing import reply_tokens
from arbor.protocol.messages import Turn
from arbor.runs.grpo.transcripts import Form, described_turns
from tests.chat.test_replies import chat_for

AS_MESSAGES = Form(new_only=True, as_messages=True)
SYSTEM, ASK, THANK = (
    make_message("system", "Be brief."),
    make_message("user", "Whither?"),
    make_message("user", "Thanks!"),
)


def sample_of(chat, messages, reply):
    conversation = Conversation(messages)
    turn = Turn.of(chat.prompt(conversation), reply_tokens(chat, conversation, reply))
    return SampledTurn(turn, "stop", exchange=exchanges_of(conversation, [reply])[0])


def test_a_turn_goes_on_from_the_reply_that_its_agent_chose():
    chat, north, south = (
        chat_for("qwen3"),
        make_message("assistant", "North."),
        make_message("assistant", "South."),
    )
    turns = [([ASK], north), ([ASK], south), ([ASK, north, THANK], south)]
    *_, last = described_turns([sample_of(chat, *each) for each in turns], chat, AS_MESSAGES)
    assert (last["continues"], last["messages"]) == (0, [THANK])


def test_a_reply_that_the_agent_has_changed_is_shown_again_unless_it_was_only_trimmed():
    chat, reply = chat_for(None), make_message("assistant", "North.\n")
    for sent, is_shown in [("North.", False), ("North.\nObservation: cold", True)]:
        turns = [([ASK], reply), ([ASK, back := make_message("assistant", sent), THANK], reply)]
        _, last = described_turns([sample_of(chat, *each) for each in turns], chat, AS_MESSAGES)
        assert (last["continues"], last["messages"]) == (0, [back, THANK] if is_shown else [THANK])


def test_a_turn_that_was_stored_without_its_messages_is_shown_as_its_text():
    chat, reply = chat_for(None), make_message("assistant", "North.")
    (turn,) = described_turns([replace(sample_of(chat, [ASK], reply), exchange=None)], chat, AS_MESSAGES)
    assert (turn["messages"], turn["reply"]) == ([make_message("prompt", turn["prompt"])], reply)


def test_a_side_conversation_is_told_apart_and_the_main_one_goes_on_after_it():
    chat, reply = chat_for("qwen3"), make_message("assistant", "North.")
    prompts = [
        [SYSTEM, ASK],
        [SYSTEM, make_message("user", "Sum it up.")],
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
    chat, example = chat_for("qwen3"), make_message("assistant", "South.")
    (turn,) = described_turns([sample_of(chat, [ASK, example, THANK], example)], chat, AS_MESSAGES)
    assert turn["messages"] == [ASK, example, THANK]

    texts = [("1, 2,", " 3"), ("1, 2, 3;", " 4")]
    samples = [SampledTurn(Turn.of(*map(chat.vocabulary.encode, pair)), "length") for pair in texts]
    assert [(turn["messages"], turn["reply"]) for turn in described_turns(samples, chat, AS_MESSAGES)] == [
        ([make_message("prompt", "1, 2,")], make_message("assistant", " 3")),
        ([make_message("prompt", ";")], make_message("assistant", " 4")),
    ]
