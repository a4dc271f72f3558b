"""What a request demands of a reply, and the grammar that makes sampling meet those demands."""

from dataclasses import dataclass
from typing import Literal

from arbor.chat.arguments import arguments_grammar
from arbor.chat.branches import Schema
from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, Tool
from arbor.chat.features import NAME
from arbor.chat.lark import Lark, either, regex_terminal
from arbor.chat.layout import CallLayout
from arbor.chat.schemas import normalised, parameters_of
from arbor.errors import InvalidInput

_LINE_BREAKS = r"\n{1,2}"


@dataclass(frozen=True)
class ReplyRules:
    tool_choice: Literal["none", "auto", "required"] = "none"
    # The names of the tools that may be called, or None if all may.
    only: frozenset[str] | None = None
    # The names of the tools whose arguments must fit their schemas, even in a call that is not forced.
    strict: frozenset[str] = frozenset()
    parallel_calls: bool = True
    # The JSON schema that the reply's content must fit.
    schema: Schema | None = None

    def callable_tools(self, conversation: Conversation) -> list[Tool]:
        tools = [] if self.tool_choice == "none" else conversation.tools
        return [tool for tool in tools if self.only is None or tool["function"]["name"] in self.only]

    @property
    def allows_free_text(self) -> bool:
        return self.tool_choice != "required" and self.schema is None

    @property
    def may_need_grammar(self) -> bool:
        return not self.allows_free_text or bool(self.strict) or self.only is not None


def reply_grammar(rules: ReplyRules, conversation: Conversation, prompt: list[int], chat: Chat) -> str | None:
    """The Lark grammar that enforces the rules on a reply, or None if the reply is unconstrained."""
    tools = rules.callable_tools(conversation)
    # A prefilled reply is exempt from `strict`, which SDKs set by default.
    has_strict_tools = rules.strict and not conversation.prefilled
    if rules.allows_free_text and not (tools and (has_strict_tools or rules.only is not None)):
        return None
    try:
        return _ReplyGrammar(rules, conversation, chat).text(chat.end_of(prompt))
    except RecursionError:
        raise InvalidInput("the JSON schema cannot be enforced: it is nested too deeply") from None


class _ReplyGrammar:
    def __init__(self, rules: ReplyRules, conversation: Conversation, chat: Chat) -> None:
        self._rules, self._conversation, self._layout = rules, conversation, chat.layout
        self._lark = Lark(chat.vocabulary)
        self._tools = rules.callable_tools(conversation)

    def text(self, end_of_prompt: str) -> str:
        if self._conversation.prefilled:
            raise InvalidInput("a prefilled reply cannot be held to a schema or to tool_choice")
        return self._lark.grammar(f"{self._reasoning(end_of_prompt)} {either(self._answers())}")

    def _reasoning(self, prompt: str) -> str:
        if not (marks := self._layout.reasoning):
            return ""
        lark = self._lark
        line_breaks = f"{regex_terminal(_LINE_BREAKS)}?"
        # Allow reasoning only with tools or `enable_thinking`, since it could use up `max_tokens`.
        if not (self._tools or self._conversation.template_options.get("enable_thinking")):
            return lark.literal(marks.ending) if marks.is_opened_by(prompt) else ""
        if marks.is_closed_by(prompt):
            return "" if prompt.endswith("\n") else line_breaks
        rest = f"{lark.text_until(marks.ending.rstrip())} {line_breaks}"
        return rest if marks.is_opened_by(prompt) else f"({lark.literal(marks.opening)} {rest})?"

    def _answers(self) -> list[str]:
        """An expression for each kind of answer that may follow the reasoning, including its end token."""
        lark, rules, layout, calls = self._lark, self._rules, self._layout, self._layout.calls
        answers = []
        opening = lark.literal(layout.content_opening)
        ending = f"{lark.literal(layout.content_ending)} <[{layout.end_token}]>"
        if rules.tool_choice != "required" and rules.schema is not None:
            answers.append(f"{opening} {lark.json(normalised(rules.schema, lenient=False))} {ending}")
        if not (self._tools and calls):
            return answers
        if not rules.allows_free_text:
            return [*answers, f"{lark.literal(calls.opening)} {self._calls(calls)}"]
        # Allow free text before a tool call, unless the template starts ordinary text with a tag of its own.
        lead = lark.literal if layout.content_opening.strip() else lark.text_until
        return [
            f"{opening} {lark.text_without(calls.opening)} {ending}",
            f"{lead(calls.opening)} {self._calls(calls)}",
        ]

    def _calls(self, layout: CallLayout) -> str:
        """An expression for a reply's tool calls, from the first tool's name to the end token."""
        lark = self._lark
        call = lark.rule(either(self._call(tool, layout) for tool in self._tools))
        more = f"({lark.with_any_id(layout.between)} {call})*" if layout.between else ""
        ending = f"{lark.with_any_id(layout.ending)} <[{layout.end_token}]>"
        return f"{call} {more if self._rules.parallel_calls else ''} {ending}"

    def _call(self, tool: Tool, layout: CallLayout) -> str:
        name = tool["function"]["name"]
        try:
            arguments = arguments_grammar(
                self._lark, parameters_of(tool), layout, name not in self._rules.strict
            )
        except InvalidInput as error:
            raise InvalidInput(f"tools: {name}: {error}") from None
        return f"{self._lark.with_any_id(name + layout.after_name.replace(NAME, name))} {arguments}"
