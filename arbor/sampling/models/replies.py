"""Reading sampled tokens as text, reasoning and tool calls, whole or as they arrive."""

import re
from dataclasses import dataclass, field
from typing import Any

from tokenizers.decoders import DecodeStream

from arbor.sampling.models.chat import REASONING_FIELDS, Chat, Tool, ToolCall
from arbor.sampling.models.schemas import with_plain_types


@dataclass
class Reply:
    """A whole reply, or the next piece of one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def after(self, shown: "Reply") -> "Reply":
        return Reply(
            self.content[len(shown.content) :], self.reasoning[len(shown.reasoning) :], self.tool_calls
        )


@dataclass(frozen=True)
class ReplyFormat:
    chat: Chat
    prompt: list[int]
    stop: tuple[str, ...]
    # Whether to look for reasoning, and for calls to `tools`.
    structured: bool
    tools: list[Tool]
    max_tool_calls: int | None = None

    def parser(self, with_tools: bool) -> Any:
        """transformers' incremental parser for this model, or None if the reply is plain text."""
        template = self.chat.response_template if self.tools or self.chat.parses_all_replies else None
        if not (self.structured and template):
            return None
        if not (with_tools and self.tools):
            fields = {name: rule for name, rule in template["fields"].items() if name != "tool_calls"}
            template = template | {"fields": fields}
        tools = list(map(with_plain_types, self.tools))
        return self.chat.tokenizer.get_response_parser(template, prefix=self.prompt, tools=tools or None)

    def before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]

    def _closed_calls(self, text: str) -> int:
        """The parser closes a call that was cut off, and gives the arguments that it has so far."""
        rule = (self.chat.response_template or {})["fields"]["tool_calls"]
        return len(re.findall(rule.get("close_pattern") or re.escape(rule.get("close", "")), text))

    def read(self, tokens: list[int]) -> Reply:
        # A tool call that is malformed or cut off stays in the content, for the program to judge.
        for with_tools in (True, False):
            if parser := self.parser(with_tools):
                text = self.before_stop(self.chat.tokenizer.decode(tokens))
                try:
                    events = parser.feed(text)
                    message, last_events = parser.finalize()
                    reply = Reply(
                        tool_calls=[ToolCall.parsed(call) for call in message.get("tool_calls", [])]
                    )
                except (ValueError, TypeError, KeyError):
                    continue
                if (
                    reply.tool_calls
                    and tokens[-1] not in self.chat.end_tokens
                    and self._closed_calls(text) < len(reply.tool_calls)
                ):
                    continue
                reply.tool_calls = reply.tool_calls[: self.max_tool_calls]
                _add_text(reply, events + last_events, self.chat)
                return reply
        return Reply(self.before_stop(self.chat.tokenizer.decode(tokens, skip_special_tokens=True)))


class ReplyStream:
    """Gives the part of a growing reply that is certain: always a prefix of what `read` gives in the end."""

    def __init__(self, format: ReplyFormat) -> None:
        self.shown = Reply()
        self._format = format
        self._parser = format.parser(with_tools=True)
        self._decoder = DecodeStream(skip_special_tokens=self._parser is None)
        # Text that could still turn out to begin a stop string.
        self._held = ""
        self._waiting = False

    def feed(self, tokens: list[int]) -> Reply:
        if self._waiting:
            return Reply()
        backend = self._format.chat.tokenizer.backend_tokenizer
        text = self._held + "".join(self._decoder.step(backend, token) or "" for token in tokens)
        doubtful = max(map(len, self._format.stop), default=1) - 1
        certain = min(len(self._format.before_stop(text)), max(0, len(text) - doubtful))
        text, self._held = text[:certain], text[certain:]
        piece = self._parse(text) if self._parser else Reply(text)
        self.shown.content += piece.content
        self.shown.reasoning += piece.reasoning
        return piece

    def _parse(self, text: str) -> Reply:
        """From a tool call on, the rest waits: only the whole reply shows whether the call is well formed."""
        piece = Reply()
        try:
            events = self._parser.feed(text)
        except (ValueError, TypeError, KeyError):
            self._waiting = True
            return piece
        calls = [index for index, event in enumerate(events) if event["field"] == "tool_calls"]
        self._waiting = bool(calls)
        _add_text(piece, events[: min(calls, default=None)], self._format.chat)
        return piece


def _add_text(reply: Reply, events: list[dict[str, Any]], chat: Chat) -> None:
    for event in events:
        if event["type"] == "region_chunk" and event["field"] == "content":
            reply.content += chat.without_end_tokens(event["text"])
        elif event["type"] == "region_chunk" and event["field"] in REASONING_FIELDS:
            reply.reasoning += chat.without_end_tokens(event["text"])
