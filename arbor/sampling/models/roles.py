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
from arbor.sampling.models.rendering import Template
from arbor.sampling.models.vocabulary import Vocabulary

_SYSTEM, _OTHER_RESULT, _OTHER_ID = "probe_system", "probe_other_result", "probeid01"
_REPLY, _NEXT = said("assistant", CONTENT), said("user", FOLLOW_UP)
_CALL = said("assistant", tool_calls=[probe_call({})])
_TWO_CALLS = said("assistant", tool_calls=[probe_call({}), probe_call({}, _OTHER_ID)])
_OTHER_ANSWER = said("tool", _OTHER_RESULT, tool_call_id=_OTHER_ID, name=NAME)


class RoleMarks:
    """It is for people to read by. Nothing that is sampled or trained depends on it."""

    def __init__(self, template: Template, vocabulary: Vocabulary, layout: ReplyLayout) -> None:
        self._template, self._vocabulary, self._end_tokens = template, vocabulary, set(layout.end_tokens)
        roles: dict[str, str] = {}
        for probe in (self._of_dialogue, self._of_later_system, self._of_result, self._of_second_result):
            # A template may refuse a role, or write it in another shape.
            with suppress(InvalidInput, ValueError, IndexError):
                for role, mark in probe():
                    if role == "assistant" and layout.reasoning:
                        # Requests differ in whether the prompt opens reasoning, or closes it.
                        for part in (layout.reasoning.opening, layout.reasoning.ending):
                            mark = (
                                mark.rstrip().removesuffix(part.strip())
                                if re.fullmatch(TAG, part.strip())
                                else mark
                            )
                    if mark.strip():
                        roles.setdefault(_pattern(mark), role)
        # The longest first, since a tool's mark may begin as the user's does.
        patterns = sorted(roles, key=len, reverse=True)
        self._any = re.compile("|".join(f"{each}()" for each in patterns) or "(?!)")
        self._role_of_group = {number: roles[each] for number, each in enumerate(patterns, start=1)}
        self._beginning = ""
        with suppress(InvalidInput, IndexError):
            before = self._render([said("system", _SYSTEM), ASKED]).split(_SYSTEM)[0]
            # What follows its tags and a role's name, such as a date, is part of the message.
            self._beginning = re.findall(rf"^(?:{TAG}|\w+(?=<|\n))*", before)[0]
        self._endings = [vocabulary.text([token]) for token in self._end_tokens]
        self._special = self._endings + [vocabulary.text([token]) for token in vocabulary.special_tokens]

    def split(self, prompt: str) -> list[tuple[str, str]]:
        """Roles and texts. The last is the assistant's, as far as it is begun. Empty if nothing is marked."""
        messages, role, start = [], "system", 0
        for mark in self._any.finditer(prompt):
            # Some templates write a reply's reasoning, content and calls as several messages.
            if not role == (next_role := self._role_of_group[mark.lastindex or 0]) == "assistant":
                messages.append((role, prompt[start : mark.start()]))
                role, start = next_role, mark.end()
        if messages:
            first = messages[0][1]
            messages[0] = (
                "system",
                first.removeprefix(common_part(first[: len(self._beginning)], self._beginning)),
            )
        return [*messages, (role, prompt[start:])] if role == "assistant" else []

    def without_ending(self, role: str, text: str) -> str:
        """A reply's other special tokens may belong to its reasoning or its calls."""
        endings = self._endings if role == "assistant" else self._special
        while ending := next(filter((text := text.rstrip()).endswith, filter(None, endings)), None):
            text = text.removesuffix(ending)
        return text

    def _of_dialogue(self) -> Iterator[tuple[str, str]]:
        text = self._render([ASKED, _REPLY, _NEXT])
        yield "assistant", common_part(_between(text, QUESTION, CONTENT), _between(text, FOLLOW_UP, None))
        between = _between(text, CONTENT, FOLLOW_UP)
        # A reply that another message follows may end in a tag that never ends a sample.
        if not self._end_tokens.intersection(tags := self._vocabulary.tags_in(between)):
            self._end_tokens.update(tags[:1])
        yield "user", (mark := self._after_reply(between))
        # Where the reply's end token belongs to the mark, the first message has only the rest.
        yield "user", common_part(mark, text.partition(QUESTION)[0], backwards=True)

    def _of_later_system(self) -> Iterator[tuple[str, str]]:
        text = self._render([ASKED, _REPLY, said("system", _SYSTEM), _NEXT])
        yield "system", self._after_reply(_between(text, CONTENT, _SYSTEM))

    def _of_result(self) -> Iterator[tuple[str, str]]:
        text = self._render([ASKED, _CALL, ANSWERED, _REPLY, _NEXT], tools=True)
        yield "tool", self._after_reply(_between(text, QUESTION, RESULT))
        prompt = self._render([ASKED, _CALL, ANSWERED], tools=True)
        yield "assistant", common_part(_between(text, RESULT, CONTENT), _between(prompt, RESULT, None))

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
