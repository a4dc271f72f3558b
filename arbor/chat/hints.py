"""Putting a hint, which only the teacher model sees, into the prompts of a rollout's turns."""

from dataclasses import replace

from msgspec import structs

from arbor.algorithms.rollouts import SampledTurn
from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, Message
from arbor.chat.dialogue import conversation_of
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import TokenChain

_GAP = "\n\n"


def hinted_turns(chat: Chat, samples: list[SampledTurn], hint: str) -> list[Turn]:
    """Return the turns with the hint after the user's last message, or first in a prompt without a user.

    A turn that continues an earlier turn's conversation gets the hint in the same message as that turn. The
    turns then share their prefixes for the teacher, as they do for the student.
    """
    # The conversation prefixes whose last message got the teacher's hint, so later turns put it there too.
    beginnings: list[list[Message]] = []
    turns = []
    for sample in samples:
        conversation, turn = conversation_of(sample.exchange), sample.turn
        if conversation and (place := _place_in(conversation, beginnings)) is not None:
            messages = [*conversation.messages]
            messages[place] = messages[place] | {"content": messages[place]["content"] + _GAP + hint}
            prompt = chat.vocabulary.encode(chat.prompt_text(replace(conversation, messages=messages)))
        else:
            prompt = turn.prompt.tolist()
            start = 1 if prompt[0] == chat.tokenizer.bos_token_id else 0
            prompt[start:start] = chat.vocabulary.encode(hint + _GAP)
        tokens = TokenChain.of([*prompt, *turn.completion])
        turns.append(structs.replace(turn, tokens=tokens, prompt_length=len(prompt)))
    return turns


def _place_in(conversation: Conversation, beginnings: list[list[Message]]) -> int | None:
    """The index of the message to append the teacher's hint to. `beginnings` remembers earlier choices."""
    messages = conversation.messages
    for beginning in beginnings:
        if messages[: len(beginning)] == beginning:
            return len(beginning) - 1
    place = max((place for place, each in enumerate(messages) if each["role"] == "user"), default=None)
    if place is not None:
        beginnings.append(messages[: place + 1])
    return place
