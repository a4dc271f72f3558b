"""Finding the messages in a prompt's text again, by the marks that its chat template puts between them."""

import re
from collections.abc import Iterator
from contextlib import suppress

from arbor.errors import InvalidInput
from arbor.sampling.models.conversation import Conversation, Message, said
from arbor.sampling.models.features import (
    ANSWERED,
    ASKED,
    CALL_ID,
    CONTENT,
    FOLLOW_UP,
    NAME,
    QUESTION,
    RESULT,
    TOOLS,
    probe_call,
)
from arbor.sampling.models.layout import TAG, ReplyLayout, common_part
from arbor.sampling.models.marks import NEVER
from arbor.sampling.models.rendering import Template
from arbor.sampling.models.vocabulary import Vocabulary

# What a probe raises if the template refuses a role, or writes it in another shape.
_NOT_WRITTEN = (InvalidInput, ValueError, IndexError)
_SYSTEM, _OTHER_RESULT, _OTHER_ID = "probe_system", "probe_other_result", "probeid01"
_REPLY, _NEXT = said("assistant", CONTENT), said("user", FOLLOW_UP)
_CALL = said("assistant", tool_calls=[probe_call({})])
_TWO_CALLS = said("assistant", tool_calls=[probe_call({}), probe_call({}, _OTHER_ID)])
_OTHER_ANSWER = said("tool", _OTHER_RESULT, tool_call_id=_OTHER_ID, name=NAME)


class RoleMarks:
    """It is for people to read by, and finds the place for a hint. Nothing that is sampled depends on it."""

    def __init__(self, template: Template, vocabulary: Vocabulary, layout: ReplyLayout) -> None:
        self._template, self._vocabulary, self._reasoning = template, vocabulary, layout.reasoning
        self._end_tokens = layout.end_tokens | self._end_of_earlier_reply(layout)
        self._endings = [vocabulary.text([token]) for token in self._end_tokens]
        self._special = self._endings + [vocabulary.text([token]) for token in vocabulary.special_tokens]
        self._beginning = self._before_system_message()
        roles = self._roles_by_pattern()
        # The longest first, since a tool's mark may begin as the user's does.
        patterns = sorted(roles, key=len, reverse=True)
        self._any = re.compile("|".join(f"{each}()" for each in patterns) or NEVER)
        self._role_of_group = {number: roles[each] for number, each in enumerate(patterns, start=1)}

    def split(self, prompt: str) -> list[tuple[str, str]]:
        """Roles and texts. The last is the assistant's, as far as it is begun. Empty if nothing is marked."""
        return [(role, prompt[place]) for role, place in self._places(prompt)]

    def end_of_question(self, prompt: str) -> int | None:
        """Where the text of the user's last message ends, if there is one."""
        for role, place in reversed(self._places(prompt)):
            if role == "user":
                return int(place.start) + len(self.without_ending(role, prompt[place]))
        return None

    def _places(self, prompt: str) -> list[tuple[str, slice]]:
        messages, role = [], "system"
        start = len(common_part(prompt[: len(self._beginning)], self._beginning))
        for mark in self._any.finditer(prompt):
            next_role = self._role_of_group[mark.lastindex or 0]
            # Some templates write a reply's reasoning, content and calls as several messages.
            if (role, next_role) != ("assistant", "assistant"):
                messages.append((role, slice(start, mark.start())))
                role, start = next_role, mark.end()
        return [*messages, (role, slice(start, None))] if role == "assistant" else []

    def without_ending(self, role: str, text: str) -> str:
        """A reply's other special tokens may belong to its reasoning or its calls."""
        endings = self._endings if role == "assistant" else self._special
        while ending := next(filter((text := text.rstrip()).endswith, filter(None, endings)), None):
            text = text.removesuffix(ending)
        return text

    def _end_of_earlier_reply(self, layout: ReplyLayout) -> set[int]:
        """A reply that another message follows may end in a tag that never ends a sample."""
        with suppress(*_NOT_WRITTEN):
            tags = self._vocabulary.tags_in(
                _between(self._render([ASKED, _REPLY, _NEXT]), CONTENT, FOLLOW_UP)
            )
            return set() if layout.end_tokens.intersection(tags) else set(tags[:1])
        return set()

    def _before_system_message(self) -> str:
        """Only tags and the role's name. What follows those, such as a date, is part of the message."""
        with suppress(*_NOT_WRITTEN):
            before = self._render([said("system", _SYSTEM), ASKED]).split(_SYSTEM)[0]
            return str(re.findall(rf"^(?:{TAG}|\w+(?=<|\n))*", before)[0])
        return ""

    def _roles_by_pattern(self) -> dict[str, str]:
        roles: dict[str, str] = {}
        for probe in (self._of_dialogue, self._of_later_system, self._of_result, self._of_second_result):
            with suppress(*_NOT_WRITTEN):
                for role, mark in probe():
                    if mark.strip():
                        roles.setdefault(_pattern(mark), role)
        return roles

    def _before_reply(self, in_history: str, in_prompt: str) -> str:
        """Without any tag of reasoning, since requests differ in whether the prompt opens or closes that."""
        mark = common_part(in_history, in_prompt)
        for part in (self._reasoning.opening, self._reasoning.ending) if self._reasoning else ():
            if re.fullmatch(TAG, tag := part.strip()):
                mark = mark.rstrip().removesuffix(tag)
        return mark

    def _of_dialogue(self) -> Iterator[tuple[str, str]]:
        text = self._render([ASKED, _REPLY, _NEXT])
        yield (
            "assistant",
            self._before_reply(_between(text, QUESTION, CONTENT), _between(text, FOLLOW_UP, None)),
        )
        yield "user", (mark := self._after_reply(_between(text, CONTENT, FOLLOW_UP)))
        # Where the reply's end token belongs to the mark, the first message has only the rest.
        yield "user", common_part(mark, text.partition(QUESTION)[0], backwards=True)

    def _of_later_system(self) -> Iterator[tuple[str, str]]:
        text = self._render([ASKED, _REPLY, said("system", _SYSTEM), _NEXT])
        yield "system", self._after_reply(_between(text, CONTENT, _SYSTEM))

    def _of_result(self) -> Iterator[tuple[str, str]]:
        text = self._render([ASKED, _CALL, ANSWERED, _REPLY, _NEXT], tools=True)
        yield "tool", self._after_reply(_between(text, QUESTION, RESULT))
        prompt = self._render([ASKED, _CALL, ANSWERED], tools=True)
        yield "assistant", self._before_reply(_between(text, RESULT, CONTENT), _between(prompt, RESULT, None))

    def _of_second_result(self) -> Iterator[tuple[str, str]]:
        text = self._render([ASKED, _TWO_CALLS, ANSWERED, _OTHER_ANSWER], tools=True)
        yield "tool", _between(text, RESULT, _OTHER_RESULT)

    def _after_reply(self, text: str) -> str:
        """From the reply's end token on. That token may be all that tells the next role."""
        parts = self._vocabulary.split_at_tags(text)
        end = max(place for place, part in enumerate(parts) if part in self._end_tokens)
        texts = [part if isinstance(part, str) else self._vocabulary.text([part]) for part in parts[end:]]
        return "".join(texts[1:] if any(isinstance(part, int) for part in parts[end + 1 :]) else texts)

    def _render(self, messages: list[Message], tools: bool = False) -> str:
        return self._template.render(
            Conversation(messages, TOOLS if tools else []), add_generation_prompt=True
        )


def _between(text: str, first: str, second: str | None) -> str:
    after = text.rsplit(first, 1)[1]
    return after[: after.index(second)] if second else after


def _pattern(mark: str) -> str:
    """A mark may hold a tool's name or a call's id."""
    return r"[^\s<>\[\]{}]{1,256}?".join(
        map(re.escape, re.split(f"{NAME}|{CALL_ID}|{_OTHER_ID}", mark.strip()))
    )
