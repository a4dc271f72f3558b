"""Turning one model's prompts into tokens, and finding where its replies begin and end."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from arbor.chat.conversation import Conversation, Prompt
from arbor.chat.layout import ReplyLayout
from arbor.chat.parsing import Part, PartEndings
from arbor.chat.pieces import PieceEncoder
from arbor.chat.probing import Probe
from arbor.chat.rendering import Template
from arbor.chat.vocabulary import Vocabulary
from arbor.errors import ContextOverflow, InvalidInput

# This many tokens at the end of a prompt are enough to hold a mark that opens or closes reasoning.
_PROMPT_END_TOKENS = 48


class Chat:
    """A model's tokenizer and chat template, and the reply format learned by rendering test messages."""

    def __init__(
        self,
        tokenizer: Any,
        context_length: int,
        configured_ends: Iterable[int] = (),
        embeddings: int | None = None,
    ) -> None:
        """`configured_ends` are the tokens at which the model's own files tell an engine to stop."""
        self.tokenizer = tokenizer
        self.template = Template(tokenizer)
        self.vocabulary = Vocabulary(tokenizer, embeddings or len(tokenizer), context_length)
        ends = [tokenizer.eos_token_id, *configured_ends]
        self._configured_ends = [token for token in dict.fromkeys(ends) if token is not None]
        if not self._configured_ends:
            raise InvalidInput("neither the model's tokenizer nor its config has an eos_token")
        self.probe = Probe(self.template, self.vocabulary, self._configured_ends)

    def with_template(self, template: str) -> "Chat":
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = template
        return Chat(tokenizer, self.vocabulary.context_length, self._configured_ends, self.vocabulary.size)

    @cached_property
    def layout(self) -> ReplyLayout:
        return self.probe.layout()

    @property
    def is_warm(self) -> bool:
        """Whether the template has been probed, which is the slow part of a first request."""
        return "layout" in vars(self)

    @cached_property
    def part_endings(self) -> PartEndings:
        return PartEndings(self.layout)

    @property
    def end_of_text(self) -> int:
        return self._configured_ends[0]

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """Every token that ends a sample, whether the model's config or its chat template names the token."""
        return tuple(dict.fromkeys([*self._configured_ends, *sorted(self.layout.end_tokens)]))

    @cached_property
    def hidden_in_plain_text(self) -> frozenset[int]:
        """The tokens that are left out of the text of a completion that has no chat template."""
        return self.vocabulary.special_tokens.union(self.end_tokens)

    @cached_property
    def hidden_in_replies(self) -> frozenset[int]:
        """The ids of the special tokens that are left out when a chat reply is decoded.

        If the template has reasoning or tool calls, only end and pad tokens are, as the parser needs others.
        """
        if not (self.layout.reasoning or self.layout.calls):
            return self.hidden_in_plain_text
        return frozenset([*self.end_tokens, self.tokenizer.pad_token_id])

    def prompt(self, prompt: Prompt) -> list[int]:
        """Tokenise a prompt of any kind, and refuse one that is empty or far too long."""
        match prompt:
            case Conversation():
                tokens = self._pieces.encode(self.prompt_text(prompt))
            case str():
                has_bos = self.tokenizer.bos_token and prompt.startswith(self.tokenizer.bos_token)
                tokens = self.vocabulary.encode(prompt, add_special_tokens=not has_bos)
            case list():
                tokens = prompt
        if len(tokens) > 2 * (limit := self.vocabulary.context_length):
            reason = f"This model's maximum context length is {limit} tokens, "
            reason += "and the prompt has more than twice that"
            raise ContextOverflow.of(len(tokens), limit - 1, reason)
        if not tokens:
            raise InvalidInput("the prompt is empty")
        return tokens if isinstance(prompt, Conversation) else self.vocabulary.require_known(tokens)

    @cached_property
    def _pieces(self) -> PieceEncoder:
        written = f"{self.template.source} {self.tokenizer.eos_token}"
        return PieceEncoder(self.vocabulary, self.vocabulary.tags_named_in(written))

    def prompt_text(self, conversation: Conversation) -> str:
        if conversation.tools and self.template.source and not self.layout.calls:
            raise InvalidInput(
                "tools: the chat template does not show how this model writes tool calls; "
                'give its run the option chat_template, such as "qwen3_instruct_2507"'
            )
        return self.template.render(conversation, add_generation_prompt=not conversation.prefilled)

    def is_whole_prompt(self, text: str) -> bool:
        """Whether a data set's text needs no chat template: it has one applied, or the model has none."""
        if not self.template.source:
            return True
        opening, before_reply = self._marks_of_a_prompt
        bare = text.removeprefix(self.tokenizer.bos_token or "").lstrip()
        return bool((opening and bare.startswith(opening)) or (before_reply and before_reply in text))

    @cached_property
    def _marks_of_a_prompt(self) -> tuple[str, str]:
        return self.probe.marks_of_a_prompt(self.tokenizer.bos_token or "")

    def end_of(self, prompt: list[int]) -> str:
        """The text of a prompt's last tokens, which shows whether the prompt opens or closes reasoning."""
        return self.vocabulary.text(prompt[-_PROMPT_END_TOKENS:])

    def part_after(self, conversation: Conversation, prompt: list[int]) -> Part:
        """The part of a reply, such as reasoning or content, in which the model starts after this prompt."""
        reasoning = self.layout.reasoning
        if not conversation.prefilled:
            return "opened" if reasoning and reasoning.is_opened_by(self.end_of(prompt)) else "start"
        begun = conversation.messages[-1]["content"]
        if reasoning and begun.rfind(reasoning.opening_mark) > begun.rfind(reasoning.ending_mark):
            return "reasoning"
        return "content" if begun else "start"
