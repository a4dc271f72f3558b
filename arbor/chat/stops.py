"""A request's stop strings. They are meant for a reply's answer, so they do not end its reasoning."""

from dataclasses import dataclass

from arbor.chat.layout import ReasoningLayout
from arbor.chat.parsing import Part


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...] = ()
    # The marks around reasoning, or None if the reply cannot have reasoning.
    reasoning: ReasoningLayout | None = None
    # The part of the reply, such as reasoning or content, in which the model starts.
    part: Part = "content"

    def first_in(self, text: str) -> tuple[int, str] | None:
        """The index and the stop string at which a reply with this text stops, if it stops."""
        answer_start, found = self._start_of_answer(text), []
        for string in self.strings:
            # Stop strings are looked for only after reasoning, unless they contain its closing tag.
            ends_reasoning = self.reasoning and self.reasoning.ending_mark in string
            if (place := text.find(string, 0 if ends_reasoning else answer_start)) >= 0:
                found.append((place, string))
        return min(found, default=None)

    def to_watch_after(self, text: str) -> tuple[str, ...]:
        """The stop strings to send to a worker that continues `text`: in reasoning, just its closing tag."""
        if self.reasoning and self._has_reasoning(text) and self.reasoning.ending_mark not in text:
            return (self.reasoning.ending_mark,)
        return self.strings

    def _has_reasoning(self, text: str) -> bool:
        if not self.reasoning or self.part == "content":
            return False
        return self.part != "start" or text.lstrip().startswith(self.reasoning.opening_mark)

    def _start_of_answer(self, text: str) -> int:
        """The index at which the answer begins, after any reasoning and the template's line breaks."""
        if not self.reasoning or self.part == "content":
            return 0
        if self._has_reasoning(text):
            answer = text.partition(self.reasoning.ending_mark)[2]
        else:
            may_still_open = self.reasoning.opening_mark.startswith(text.lstrip())
            answer = "" if may_still_open else text
        return len(text) - len(answer.lstrip("\n"))
