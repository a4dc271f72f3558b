"""Reading sampled tokens as text, reasoning and tool calls, whole or as they arrive."""

import codecs
import json
from dataclasses import dataclass, field

from arbor.sampling.models.chat import Chat
from arbor.sampling.models.conversation import Conversation, Tool
from arbor.sampling.models.parsing import Reply, ReplyParser


@dataclass(frozen=True)
class ReplyFormat:
    chat: Chat
    prompt: list[int]
    stop: tuple[str, ...] = ()
    # None if the prompt is plain text, which the reply continues.
    conversation: Conversation | None = None
    # Those that may be called.
    tools: list[Tool] = field(default_factory=list)
    max_tool_calls: int | None = None

    def read(self, tokens: list[int]) -> Reply:
        reply = ReplyStream(self).finish(tokens)
        if surplus := reply.tool_calls[self.max_tool_calls or len(reply.tool_calls) :]:
            reply.tool_calls = reply.tool_calls[: self.max_tool_calls]
            reply.content += "".join(f"\n{json.dumps(vars(call), ensure_ascii=False)}" for call in surplus)
        return reply


class ReplyStream:
    """Gives the part of a growing reply that is certain: always a prefix of what `read` gives in the end."""

    def __init__(self, format: ReplyFormat) -> None:
        chat, conversation = format.chat, format.conversation
        self.shown = Reply()
        self._chat, self._stop = chat, format.stop
        self._parser: ReplyParser | None = None
        self._hidden = chat.hidden_in_plain_text
        if conversation:
            self._parser = ReplyParser(chat.marks, chat.part_after(conversation, format.prompt), format.tools)
            self._hidden = chat.hidden_in_replies
        self._begins_a_text = bool(conversation and not conversation.prefilled)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Text that could still turn out to begin a stop string.
        self._held = ""

    def feed(self, tokens: list[int]) -> Reply:
        text = self._held + self._decode(tokens, final=False)
        doubtful = max(map(len, self._stop), default=1) - 1
        certain = min(len(self._before_stop(text)), max(0, len(text) - doubtful))
        text, self._held = text[:certain], text[certain:]
        piece = self._parser.feed(text) if self._parser else Reply(text)
        self.shown.content += piece.content
        self.shown.reasoning += piece.reasoning
        return piece

    def finish(self, tokens: list[int]) -> Reply:
        text = self._before_stop(self._held + self._decode(tokens, final=True))
        has_ended = bool(tokens) and tokens[-1] in self._chat.end_tokens
        return self._parser.finish(text, has_ended) if self._parser else Reply(text)

    def _decode(self, tokens: list[int], final: bool) -> str:
        vocabulary, shown = self._chat.vocabulary, [token for token in tokens if token not in self._hidden]
        data = b"".join(map(vocabulary.bytes_of, shown))
        if shown and self._begins_a_text:
            self._begins_a_text = False
            data = data[1:] if vocabulary.has_prefix_space(shown[0]) else data
        return self._decoder.decode(data, final)

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._stop if stop in text), default=None)]
