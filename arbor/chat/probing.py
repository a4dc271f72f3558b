"""Finding a template's layout, by having it write replies whose parts are known words.

TRL's parsers will not do, since they know a template by its exact text and discard what they do not match.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from arbor.chat.conversation import Conversation, Message, make_message
from arbor.chat.features import (
    CONTENT,
    FOLLOW_UP,
    NAME,
    QUESTION,
    REASONING,
    RESULT,
    TOOL_RESULT,
    TOOLS,
    USER_QUESTION,
    probe_call,
)
from arbor.chat.layout import TAG, CallLayout, KeyedArguments, ReasoningLayout, ReplyLayout, common_part
from arbor.chat.rendering import Template
from arbor.chat.vocabulary import Vocabulary
from arbor.errors import InvalidInput

_KEY, _OTHER_KEY, _STRING = "probe_a", "probe_b", "probe_string"
_NUMBER, _OTHER_NUMBER = 70707, 80808
_ANSWER = make_message("assistant", CONTENT)
_CALL = make_message("assistant", tool_calls=[probe_call({})])
_NEXT_QUESTION = make_message("user", FOLLOW_UP)
_NUMBERS = {_KEY: _NUMBER, _OTHER_KEY: _OTHER_NUMBER}
# The usual marks of reasoning, for templates that never write reasoning and only strip it from content.
_CUSTOMARY_REASONING = (
    ReasoningLayout("<think>\n", "\n</think>\n\n"),
    ReasoningLayout("<|channel>thought\n", "\n<channel|>"),
)


class Probe:
    def __init__(self, template: Template, vocabulary: Vocabulary, configured_ends: list[int]) -> None:
        """The first of `configured_ends` is the end token if the template writes none after a reply."""
        self._template, self._vocabulary, self._configured_ends = template, vocabulary, configured_ends

    def layout(self) -> ReplyLayout:
        layout = ReplyLayout(self._configured_ends[0])
        # If a test conversation fails to render or parse, keep what was learned of the reply format so far.
        with suppress(InvalidInput, ValueError):
            layout = self._content_layout()
            layout = replace(layout, calls=self._call_layout(layout))
            layout = self._with_content_before_calls(layout)
        return layout

    def text_after_reasoning(self, reply: Message, reasoning: ReasoningLayout | None) -> str:
        """The text that the template writes for `reply`, without the block of reasoning."""
        text = self._reply(reply | {"reasoning_content": REASONING})
        before, ending, after = text.partition(reasoning.ending_mark) if reasoning else (text, "", "")
        return after.lstrip("\n") if ending and (REASONING in before or not before.strip()) else text

    def ending_of_content(self) -> str:
        return self._reply(_ANSWER).partition(CONTENT)[2]

    def marks_of_a_prompt(self, bos: str) -> tuple[str, str]:
        """Return the tag that begins a rendered prompt after any BOS, and the tags after a user's message.

        Either is empty if the chat template has only ordinary text there.
        """
        before, _, after = self._template.render(Conversation([USER_QUESTION]), True).partition(QUESTION)
        opening = re.match(TAG, before.removeprefix(bos).lstrip())
        # Keep only the prompt's tags that also precede a past reply: the others vary with `enable_thinking`.
        with suppress(InvalidInput):
            after = common_part(after, self._render([_ANSWER, _NEXT_QUESTION]))
        return opening[0] if opening else "", after.strip() if re.search(TAG, after) else ""

    def _content_layout(self) -> ReplyLayout:
        before, last = self._reply(_ANSWER).split(CONTENT)
        reasoning, opening = self._reasoning_layout(before)
        earlier = self._until_next(_ANSWER, _NEXT_QUESTION).partition(CONTENT)[2]
        # Tags that close reasoning occur in mid-reply, so they are ruled out as the reply's end token.
        inner = self._vocabulary.tags_in(reasoning.ending) if reasoning else []
        in_both, when_last, when_earlier = (
            [tag for tag in self._vocabulary.tags_in(text) if tag not in inner]
            for text in (common_part(last, earlier), last, earlier)
        )
        candidates = in_both or when_last or when_earlier or self._configured_ends
        end = next((tag for tag in candidates if tag in self._configured_ends), candidates[0])
        layout = ReplyLayout(end, opening, self._text_before(end, last), reasoning)
        if when_earlier and not in_both and when_earlier == self._vocabulary.tags_in(earlier):
            return replace(layout, earlier_end_token=when_earlier[0])
        return layout

    def _reasoning_layout(self, before_content: str) -> tuple[ReasoningLayout | None, str]:
        """Return the layout of reasoning, and the text that opens content after any empty reasoning."""
        reasoning = next((each for each in _CUSTOMARY_REASONING if self._mentions(each)), None)
        # Some templates write reasoning only beside a tool call, so both kinds of reply are tried.
        for answer in (_ANSWER, _CALL):
            with suppress(InvalidInput, ValueError, IndexError):
                text = self._render([answer | {"reasoning_content": REASONING}])
                before, after = text.split(REASONING)
                opening = before.removeprefix(self._render([], add_generation_prompt=True))
                if opening == before or not opening.strip():  # The prompt itself ends with <think>.
                    opening = re.findall(rf"(?:{TAG})[^<\[]*$", before)[0]
                if answer is _ANSWER:
                    ending = after.partition(CONTENT)[0]
                else:
                    ending = re.findall(rf"^\s*(?:{TAG})", after)[0]
                reasoning = ReasoningLayout(opening, ending)
                break
        if not reasoning or not (tags := re.findall(TAG, reasoning.ending)):
            return None, before_content
        opening = before_content.rpartition(tags[0])[2].lstrip("\n")
        return replace(reasoning, ending=reasoning.ending.removesuffix(opening)), opening

    def _mentions(self, reasoning: ReasoningLayout) -> bool:
        return any(mark in self._template.source for mark in (reasoning.opening_mark, reasoning.ending_mark))

    def _call_layout(self, layout: ReplyLayout) -> CallLayout:
        opening, empty = self._calls({}).split(NAME, 1)
        if layout.reasoning:
            opening = opening.rpartition(layout.reasoning.ending_mark)[2]
        end = self._end_of_calls(layout, empty)
        empty, filled = (
            self._text_before(end, self._calls(each).split(NAME, 1)[1]) for each in ({}, _NUMBERS)
        )
        as_json = re.escape(json.dumps(_NUMBERS)).replace(r"\ ", " ?")
        if len(around := re.split(as_json, filled)) == 2:
            after_name, ending = around
            empty_call = after_name + "{}"
            keyed = None
        else:
            ending = common_part(empty, filled, backwards=True)
            after_name = empty_call = empty.removesuffix(ending)
            keyed = self._keyed_arguments(filled.removeprefix(after_name).removesuffix(ending))
        between = None
        with suppress(InvalidInput, ValueError):
            between, _ = self._calls({}, {}).split(NAME, 1)[1].removeprefix(empty_call).split(NAME, 1)
        space = "" if f"{_NUMBER},{_NUMBER}" in self._calls({_KEY: [int(_NUMBER)] * 2}) else " "
        sorts_keys = self._calls(_NUMBERS) == self._calls(dict(reversed(_NUMBERS.items())))
        return CallLayout(opening.lstrip("\n"), after_name, keyed, between, ending, end, space, sorts_keys)

    def _end_of_calls(self, layout: ReplyLayout, last: str) -> int:
        """The token that ends a reply with tool calls. `last` is the text after the tool's name in a call."""
        tags = self._vocabulary.tags_in(last)
        if known := [tag for tag in tags if tag in (layout.end_token, *self._configured_ends)]:
            return known[0]
        if layout.end_token in self._vocabulary.tags_in(self.ending_of_content()):
            return tags[-1] if tags else layout.end_token
        # This template writes a reply's end token only once another message follows, so render one more.
        following = self._until_next(_CALL, TOOL_RESULT).partition(NAME)[2].removeprefix(last)
        return next(iter(self._vocabulary.tags_in(following)), layout.end_token)

    def _keyed_arguments(self, two_numbers: str) -> KeyedArguments:
        """Read the layout of arguments off `two_numbers`, the template's text for two numeric arguments."""
        words = f"{_KEY}|{_OTHER_KEY}|{_NUMBER}|{_OTHER_NUMBER}|{_STRING}"
        before_first, before_other, to_next_key, _, after_other = re.split(words, two_numbers)
        between = to_next_key.removeprefix(after_other)
        _, before_string, to_next_key, _, _ = re.split(words, self._calls(_NUMBERS | {_KEY: _STRING}))
        around_string = before_string, to_next_key.removesuffix(between)
        escapes = "\\n" in self._calls({_KEY: "two\nlines"})
        in_a_list = re.search(rf"\[({TAG}|['\"]){_STRING}", self._calls({_KEY: [_STRING]}))
        around_other, inner_quote = (before_other, after_other), in_a_list[1] if in_a_list else '"'
        return KeyedArguments(before_first, between, around_string, around_other, escapes, inner_quote)

    def _with_content_before_calls(self, layout: ReplyLayout) -> ReplyLayout:
        assert layout.calls
        before, after = self._reply(_CALL | {"content": CONTENT}).split(CONTENT)
        ending, _ = after.split(layout.calls.opening + NAME, 1)
        if layout.reasoning:
            before = before.rpartition(layout.reasoning.ending_mark)[2]
        return replace(
            layout, calls=replace(layout.calls, around_content=(before.lstrip("\n"), ending.strip()))
        )

    def _text_before(self, end_token: int, text: str) -> str:
        before, end, _ = text.partition(self._vocabulary.text([end_token]))
        return before if end else text.rstrip()

    def _calls(self, *arguments: dict[str, Any]) -> str:
        """The template's text for a reply that has one tool call for each dict of arguments."""
        return self._reply(make_message("assistant", tool_calls=list(map(probe_call, arguments))))

    def _reply(self, reply: Message) -> str:
        """The template's text for a reply, from the point at which it differs from the prompt."""
        text = self._render([reply])
        prompt = self._render([], add_generation_prompt=True, with_tools="tool_calls" in reply)
        return text.removeprefix(common_part(text, prompt))

    def _until_next(self, reply: Message, following: Message) -> str:
        """The template's text from the question up to the content of the message that follows `reply`."""
        return re.split(f"{FOLLOW_UP}|{RESULT}", self._render([reply, following]))[0]

    def _render(
        self, messages: list[Message], add_generation_prompt: bool = False, with_tools: bool = False
    ) -> str:
        """Render a question followed by `messages`, and return the text after the question."""
        tools = TOOLS if with_tools or any("tool_calls" in each for each in messages) else []
        conversation = Conversation([USER_QUESTION, *messages], tools, {"enable_thinking": True})
        return self._template.render(conversation, add_generation_prompt).rpartition(QUESTION)[2]
