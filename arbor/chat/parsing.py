"""Telling a reply's reasoning, content and tool calls apart, as its text arrives.

Only the template's own marks are taken out. What cannot be read as anything else is content.
"""

from dataclasses import dataclass, field
from typing import Literal

import regex

from arbor.chat.calls import call_reader
from arbor.chat.conversation import ParsedToolCall, Tool
from arbor.chat.layout import ReplyLayout
from arbor.chat.marks import GAP, HARMONY_CONTENT, NEVER, closing_pattern, is_harmony, loose_pattern

# The reply parser's state. "start" is before reasoning or content, and "opened" is right after a <think> tag.
Part = Literal["start", "opened", "reasoning", "content"]
# The state that the reply parser moves on to from "start" or "opened" when the next text is not a tag.
_GIVES_WAY_TO: dict[Part, Part] = {"start": "content", "opened": "reasoning"}


@dataclass
class Reply:
    """A whole reply, or the next piece of a streamed reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ParsedToolCall] = field(default_factory=list)

    def after(self, shown: "Reply") -> "Reply":
        """This reply without its beginning `shown`, which has already been streamed to the client."""
        return Reply(
            self.content[len(shown.content) :], self.reasoning[len(shown.reasoning) :], self.tool_calls
        )


class PartEndings:
    """For each state of the reply parser, a regex for what ends it. The matched group is the next state."""

    def __init__(self, layout: ReplyLayout) -> None:
        reasoning, calls = layout.reasoning, layout.calls
        self.calls = call_reader(calls) if calls else None
        lead_opening, lead_ending = calls.around_content if calls else ("", "")
        openings = "|".join(_content_opening(text) for text in (layout.content_opening, lead_opening) if text)
        if calls and is_harmony(calls):
            openings = HARMONY_CONTENT
        ending = layout.content_ending
        if ending.strip():
            ending = closing_pattern(ending)
        marks: dict[Part, dict[str, str]] = {
            "start": {"content": openings},
            "opened": {"reasoning": r"\n"},
            "reasoning": {},
            "content": {"start": loose_pattern(lead_ending), "content": ending and rf"{ending}\Z"},
        }
        if reasoning:
            marks["start"] |= {"opened": GAP + loose_pattern(reasoning.opening), "start": r"\n+"}
            marks["reasoning"] = {"start": closing_pattern(reasoning.ending)}
        self.without_calls = {part: _any_of(named) for part, named in marks.items()}
        head = {"calls": rf"\s{{0,4}}(?:{self.calls.head})"} if self.calls else {}
        self.with_calls = self.without_calls | {
            part: _any_of(marks[part] | head) for part in _GIVES_WAY_TO.values()
        }


class ReplyParser:
    def __init__(self, endings: PartEndings, part: Part, tools: list[Tool]) -> None:
        """`part` is the parser's first state. Without `tools`, text like a tool call is read as content."""
        self._endings, self._part, self._tools = endings, part, tools
        self._patterns = endings.with_calls if tools else endings.without_calls
        self._held = ""

    def feed(self, text: str) -> Reply:
        """Parse more text and return what is safe to stream. Tool calls wait, as they may prove malformed."""
        piece = Reply()
        self._held += text
        self._advance(piece, more_follows=True)
        return piece

    def finish(self, text: str, has_ended: bool) -> Reply:
        """Return the rest of the reply. `has_ended` is false for a reply that was cut off."""
        piece = Reply()
        self._held += text
        self._advance(piece, more_follows=False)
        # A tool call inside reasoning is kept as reasoning text, unless the reasoning is never closed.
        reasoning_end = self._endings.without_calls["reasoning"]
        while self._part == "reasoning" and (end := reasoning_end.search(self._held)):
            piece.reasoning += self._held[: end.start()]
            self._part, self._held = "start", self._held[end.end() :]
            self._advance(piece, more_follows=False)
        if self._held:
            piece.tool_calls = self._take_calls(has_ended)
            self._patterns = self._endings.without_calls
            self._advance(piece, more_follows=False)
        return piece

    def _advance(self, piece: Reply, more_follows: bool) -> None:
        """Move unparsed text into the output `piece`, up to a tool call or a tag that may be incomplete."""
        while self._held:
            pattern, held = self._patterns[self._part], self._held
            find = pattern.match if self._part in _GIVES_WAY_TO else pattern.search
            found = find(held, partial=more_follows)
            if not found and self._part in _GIVES_WAY_TO:
                self._part = _GIVES_WAY_TO[self._part]
                continue
            certain = found.start() if found else len(held)
            if self._part == "reasoning":
                piece.reasoning += held[:certain]
            else:
                piece.content += held[:certain]
            # Keep a tool call for later, and also a delimiter that ends the text, as it may be incomplete.
            if not found or found.groupdict().get("calls") or (more_follows and found.end() == len(held)):
                self._held = held[certain:]
                return
            self._part = next(part for part in self._patterns if found.groupdict().get(part))
            self._held = held[found.end() :]

    def _take_calls(self, has_ended: bool) -> list[ParsedToolCall]:
        assert self._endings.calls
        try:
            calls, around = self._endings.calls.read(self._held.lstrip(), self._tools, has_ended)
        except (ValueError, RecursionError):
            return []
        self._part = "content"
        # Models put commas or semicolons between calls even where their template has none.
        self._held = around.lstrip("\n") if around.strip(" \t\n,;") else ""
        return calls


def _content_opening(text: str) -> str:
    """A pattern for the mark that opens content. The template's space before the mark may be missing."""
    if not text.strip():
        return regex.escape(text)
    return (r"\s?" if text[0].isspace() else "") + loose_pattern(text)


def _any_of(named: dict[str, str]) -> regex.Pattern[str]:
    return regex.compile("|".join(f"(?P<{name}>{each})" for name, each in named.items() if each) or NEVER)
