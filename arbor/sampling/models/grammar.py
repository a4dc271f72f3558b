"""What a request demands of a reply, and the grammar that holds a sample to it."""

from dataclasses import dataclass
from typing import Literal

from arbor.errors import InvalidInput
from arbor.sampling.models.arguments import arguments_grammar
from arbor.sampling.models.chat import Chat, Conversation, Tool
from arbor.sampling.models.lark import Lark, either, regex
from arbor.sampling.models.layout import CallLayout, ReplyLayout, reply_layout
from arbor.sampling.models.schemas import Schema, parameters_of

# Enough of a prompt to hold the marker that opens reasoning.
_PROMPT_END_TOKENS = 32
_LINE_BREAKS = r"\n{1,2}"


@dataclass(frozen=True)
class ReplyRules:
    tool_choice: Literal["none", "auto", "required"] = "none"
    # The tools that may be called. None for all.
    only: frozenset[str] | None = None
    # The tools whose arguments must fit their schemas, even in a call that is not forced.
    strict: frozenset[str] = frozenset()
    parallel_calls: bool = True
    # What the content must fit, as JSON.
    schema: Schema | None = None

    def callable_tools(self, conversation: Conversation) -> list[Tool]:
        tools = [] if self.tool_choice == "none" else conversation.tools
        return [tool for tool in tools if self.only is None or tool["function"]["name"] in self.only]

    @property
    def allows_free_text(self) -> bool:
        return self.tool_choice != "required" and self.schema is None

    def is_bare_json(self, conversation: Conversation, chat: Chat) -> bool:
        """Whether the reply is JSON from its first token. Unasked reasoning could use up its `max_tokens`."""
        reasons = conversation.template_options.get("enable_thinking") and chat.parses_all_replies
        return self.schema is not None and not self.callable_tools(conversation) and not reasons


def reply_grammar(rules: ReplyRules, conversation: Conversation, prompt: list[int], chat: Chat) -> str | None:
    """None if the reply is free."""
    tools = rules.callable_tools(conversation)
    if rules.allows_free_text and not (tools and (rules.strict or rules.only is not None)):
        return None
    try:
        return _ReplyGrammar(rules, conversation, chat).text(prompt)
    except (InvalidInput, LookupError, TypeError, AttributeError, RecursionError) as error:
        # SDKs mark tools as strict unasked, so that alone is never a reason to refuse a request.
        if rules.allows_free_text and rules.only is None:
            return None
        if isinstance(error, InvalidInput):
            raise
        raise InvalidInput(f"tools: a schema is malformed: {error!r}") from None


class _ReplyGrammar:
    def __init__(self, rules: ReplyRules, conversation: Conversation, chat: Chat) -> None:
        self._rules, self._conversation, self._chat = rules, conversation, chat
        self._lark, self._tools = Lark(chat), rules.callable_tools(conversation)

    def text(self, prompt: list[int]) -> str:
        lark, rules = self._lark, self._rules
        if self._conversation.prefilled:
            raise InvalidInput("a prefilled reply cannot be held to a schema or to tool_choice")
        if rules.is_bare_json(self._conversation, self._chat):
            return lark.grammar(f"{lark.json(rules.schema or {})} {lark.ending('')}")
        layout = reply_layout(self._chat, self._conversation.template_options)
        return lark.grammar(f"{self._reasoning(layout, prompt)} {either(self._answers(layout))}")

    def _reasoning(self, layout: ReplyLayout, prompt: list[int]) -> str:
        lark = self._lark
        rest = f"{lark.text_until(layout.reasoning_ending)} {regex(_LINE_BREAKS)}?"
        if self._chat.opens_reasoning(self._chat.tokenizer.decode(prompt[-_PROMPT_END_TOKENS:])):
            return rest
        if layout.reasoning_opening.strip():
            return f"({lark.literal(layout.reasoning_opening)} {rest})?"
        return ""

    def _answers(self, layout: ReplyLayout) -> list[str]:
        lark, rules, calls = self._lark, self._rules, layout.calls
        opening, answers = lark.literal(layout.content_opening), []
        if rules.tool_choice != "required" and rules.schema is not None:
            answers.append(f"{opening} {lark.json(rules.schema)} {lark.ending(layout.content_ending)}")
        if not self._tools:
            return answers
        if not calls:
            raise InvalidInput("tool_choice: Arbor cannot hold this model's chat template to a tool call")
        if not rules.allows_free_text:
            return [*answers, f"{lark.literal(calls.opening)} {self._calls(calls)}"]
        # Content may lead up to a call, unless the template gives content an opening of its own.
        lead = lark.literal if layout.content_opening.strip() else lark.text_until
        return [
            f"{opening} {lark.text(without=calls.opening)} {lark.ending(layout.content_ending)}",
            f"{lead(calls.opening)} {self._calls(calls)}",
        ]

    def _calls(self, layout: CallLayout) -> str:
        """From the first name on."""
        lark = self._lark
        call = lark.rule(either(self._call(tool, layout) for tool in self._tools))
        more = f"({lark.literal(layout.between)} {call})*" if layout.between else ""
        return f"{call} {more if self._rules.parallel_calls else ''} {lark.ending(layout.ending)}"

    def _call(self, tool: Tool, layout: CallLayout) -> str:
        name = tool["function"]["name"]
        lenient = name not in self._rules.strict or self._rules.allows_free_text
        arguments = arguments_grammar(self._lark, parameters_of(tool), layout.keyed, lenient)
        return f"{self._lark.literal(name + layout.after_name)} {arguments}"
