"""A request's stop strings. They are meant for a reply's answer, so they do not end its reasoning."""

from dataclasses import dataclass

from arbor.chat.layout import ReasoningLayout
from arbor.chat.parsing import Part


@dataclass(frozen=True)
class Stops:
    strings: tuple[str, ...] = ()
    # None if the reply cannot have reasoning.
    reasoning: ReasoningLayout | None = None
    # Where the prompt has left off.
    part: Part = "content"

    def first_in(self, text: str) -> tuple[int, str] | None:
        """The place and the string at which a reply with this text stops."""
        start = self._start_of_answer(text)
        places = (
            (text.find(each, 0 if self._names_the_ending(each) else start), each) for each in self.strings
        )
        return min((found for found in places if found[0] >= 0), default=None)

    def to_watch_after(self, text: str) -> tuple[str, ...]:
        """The strings at which a worker that goes on from this text must pause, for `first_in` to decide."""
        if self.reasoning and self._is_in_reasoning(text):
            return (self.reasoning.ending.strip(),)
        return self.strings

    def _names_the_ending(self, string: str) -> bool:
        return bool(self.reasoning and self.reasoning.ending.strip() in string)

    def _has_reasoning(self, text: str) -> bool:
        if not self.reasoning or self.part == "content":
            return False
        return self.part != "start" or text.lstrip().startswith(self.reasoning.opening.strip())

    def _is_in_reasoning(self, text: str) -> bool:
        return bool(
            self.reasoning and self._has_reasoning(text) and self.reasoning.ending.strip() not in text
        )

    def _start_of_answer(self, text: str) -> int:
        """The line breaks before an answer are the template's, and no part of it."""
        if not self.reasoning or self.part == "content":
            return 0
        if self._has_reasoning(text):
            answer = text.partition(self.reasoning.ending.strip())[2]
        else:
            may_still_open = self.reasoning.opening.strip().startswith(text.lstrip())
            answer = "" if may_still_open else text
        return len(text) - len(answer.lstrip("\n"))
