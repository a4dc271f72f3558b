"""Tokenising the turns of a training file or a log, whose replies Arbor did not sample."""

from dataclasses import dataclass

from arbor.chat.conversation import Conversation, Message
from arbor.chat.writing import reply_tokens, text_tokens
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.protocol.messages import Turn
from arbor.sampling.choices import completion_room
from arbor.sampling.models.model import Model

# Pairs of a prompt and its reply, either as chat messages or as raw text that gets no chat template.
Turns = list[tuple[Conversation, Message] | tuple[str, str]]


@dataclass(frozen=True)
class Line:
    """One line of a file: replies to train on, each with what came before it."""

    # The line's file and line number, for error messages.
    place: str
    turns: Turns
    # Whether a length limit cut the last reply off, so that it has no end token.
    is_cut_off: bool = False

    def tokenised(self, model: Model, options: RunOptions) -> list[Turn]:
        last = len(self.turns) - 1
        try:
            return [
                _turn(asked, reply, self.is_cut_off and place == last, model, options)
                for place, (asked, reply) in enumerate(self.turns)
            ]
        except InvalidInput as error:
            raise type(error)(f"{self.place}: {error}") from None


def _turn(
    asked: Conversation | str, reply: Message | str, is_cut_off: bool, model: Model, options: RunOptions
) -> Turn:
    chat = model.chat
    if isinstance(asked, Conversation) and isinstance(reply, dict):
        prompt, completion = chat.prompt(asked), reply_tokens(chat, asked, reply)
    else:
        prompt, completion = text_tokens(chat, str(asked), str(reply))
    if is_cut_off and len(completion) > 1:
        completion.pop()
    if len(completion) > (room := completion_room(len(prompt), model, options)):
        raise InvalidInput(
            f"a reply has {len(completion)} tokens, but the context leaves room for {room} after its prompt"
        )
    return Turn.of(prompt, completion)
