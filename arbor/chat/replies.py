"""Reading sampled tokens as text, reasoning and tool calls, whole or as they arrive."""

import codecs
import json
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, Tool
from arbor.chat.parsing import Reply, ReplyParser
from arbor.chat.stops import StopStrings


@dataclass(frozen=True)
class ReplyFormat:
    """All that is needed to turn the tokens sampled for one prompt into a `Reply`."""

    chat: Chat
    prompt: list[int]
    stop: tuple[str, ...] = ()
    # The conversation that the prompt was rendered from, or None if the prompt is plain text.
    conversation: Conversation | None = None
    # The tools that the reply may call.
    tools: list[Tool] = field(default_factory=list)
    max_tool_calls: int | None = None

    @cached_property
    def stops(self) -> StopStrings:
        if not self.conversation:
            return StopStrings(self.stop)
        return StopStrings(
            self.stop, self.chat.layout.reasoning, self.chat.part_after(self.conversation, self.prompt)
        )

    def text(self, tokens: list[int]) -> str:
        """The raw text of the tokens, before it is cut at a stop string and parsed."""
        return ReplyStream(self).decode(tokens, final=True)

    def stop_string_in(self, tokens: list[int]) -> str | None:
        found = self.stops.first_in(self.text(tokens)) if self.stop else None
        return found[1] if found else None

    def tokens_until_stop(self, tokens: list[int]) -> int:
        """The length of the shortest prefix of `tokens` whose text has a stop string. One must exist."""
        if not self.stop_string_in(tokens[:-1]):
            return len(tokens)
        return bisect_left(
            range(len(tokens)), True, key=lambda count: bool(self.stop_string_in(tokens[:count]))
        )

    def read(self, tokens: list[int]) -> Reply:
        reply = ReplyStream(self).finish(tokens)
        if self.max_tool_calls:
            surplus = reply.tool_calls[self.max_tool_calls :]
            reply.tool_calls = reply.tool_calls[: self.max_tool_calls]
            reply.content += "".join(f"\n{json.dumps(vars(call), ensure_ascii=False)}" for call in surplus)
        return reply


class ReplyStream:
    """Reads a reply as its tokens arrive. Its output is always a prefix of what `ReplyFormat.read` gives."""

    def __init__(self, format: ReplyFormat) -> None:
        chat, conversation = format.chat, format.conversation
        self.shown = Reply()
        self._chat, self._stops = chat, format.stops
        self._parser: ReplyParser | None = None
        self._hidden = chat.hidden_in_plain_text
        if conversation:
            self._parser = ReplyParser(chat.part_endings, format.stops.part, format.tools)
            self._hidden = chat.hidden_in_replies
        self._begins_a_text = bool(conversation and not conversation.prefilled)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # The parser has had the first `_parsed` characters of `_text`. The rest may begin a stop string.
        self._text, self._parsed = "", 0

    def feed(self, tokens: list[int]) -> Reply:
        self._text += self.decode(tokens, final=False)
        doubtful = max(map(len, self._stops.strings), default=1) - 1
        certain = max(self._parsed, min(self._stop_index(), len(self._text) - doubtful))
        text = self._text[self._parsed : certain]
        self._parsed = certain
        piece = self._parser.feed(text) if self._parser else Reply(text)
        self.shown.content += piece.content
        self.shown.reasoning += piece.reasoning
        return piece

    def finish(self, tokens: list[int]) -> Reply:
        self._text += self.decode(tokens, final=True)
        text = self._text[self._parsed : self._stop_index()]
        has_ended = bool(tokens) and tokens[-1] in self._chat.end_tokens
        return self._parser.finish(text, has_ended) if self._parser else Reply(text)

    def decode(self, tokens: list[int], final: bool) -> str:
        vocabulary = self._chat.vocabulary
        shown = [token for token in tokens if token not in self._hidden]
        data = b"".join(map(vocabulary.bytes_of, shown))
        if shown and self._begins_a_text:
            self._begins_a_text = False
            data = data[1:] if vocabulary.has_prefix_space(shown[0]) else data
        return self._decoder.decode(data, final)

    def _stop_index(self) -> int:
        found = self._stops.first_in(self._text) if self._stops.strings else None
        return found[0] if found else len(self._text)
