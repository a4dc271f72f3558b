"""Putting a hint into prompts of which only the tokens are left."""

import numpy as np
from msgspec.structs import replace

from arbor.protocol.messages import Turn
from arbor.protocol.tokens import TOKEN_TYPE, Ints, TokenChain, common_prefix
from arbor.sampling.models.chat import Chat

_GAP = "\n\n"


def hinted_turns(chat: Chat, turns: list[Turn], hint: str) -> list[Turn]:
    """The hint follows the user's last message or, where no roles are marked, precedes the prompt.

    A turn that goes on with an earlier one's conversation has it where that one does. They then share
    their prefixes for the teacher as they do for the student.
    """
    # What comes before each place that the hint has had, and the hint's tokens there.
    places: list[tuple[Ints, list[int]]] = []
    hinted = []
    for turn in turns:
        tokens = turn.tokens.array()
        prompt = tokens[: turn.prompt_length]
        place = next((each for each in places if common_prefix(each[0], prompt) == len(each[0])), None)
        if not place:
            places.append(place := _place_in(chat, prompt, hint))
        before, added = place
        chain = TokenChain.of(np.concatenate([before, np.array(added, TOKEN_TYPE), tokens[len(before) :]]))
        hinted.append(replace(turn, tokens=chain, prompt_length=turn.prompt_length + len(added)))
    return hinted


def _place_in(chat: Chat, prompt: Ints, hint: str) -> tuple[Ints, list[int]]:
    vocabulary = chat.vocabulary
    pieces = list(map(vocabulary.bytes_of, prompt.tolist()))
    # This way of decoding can be undone, so a place in the text is a place among the bytes.
    text = b"".join(pieces).decode(errors="surrogateescape")
    if (end := chat.role_marks.end_of_question(text)) is None:
        return prompt[: int(prompt[0] == chat.tokenizer.bos_token_id)], vocabulary.encode(hint + _GAP)
    length = len(text[:end].encode(errors="surrogateescape"))
    before = prompt[: np.searchsorted(np.cumsum([0, *map(len, pieces)]), length)]
    return before, vocabulary.encode_after(vocabulary.text(before[-8:]), _GAP + hint)
