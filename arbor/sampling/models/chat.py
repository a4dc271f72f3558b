"""A model's tokenizer and chat template."""

import copy
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jinja2

from arbor.errors import ContextOverflow, InvalidInput
from arbor.sampling.models.response_templates import fitting_rules, known_rules

# Both are in the form that transformers' templates take.
Message = dict[str, Any]
Tool = dict[str, Any]

_THINK, END_THINK = "<think>", "</think>"
_THINK_TAG = re.compile(f"{_THINK}|{END_THINK}")
# What response templates call a reply's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any

    @classmethod
    def parsed(cls, call: dict[str, Any]) -> Self:
        function = call["function"]
        if not isinstance(function["name"], str):
            raise TypeError("a tool's name is a string")
        json.dumps(function, allow_nan=False)  # A number such as 1e999 is read as one that JSON cannot carry.
        return cls(function["name"], function.get("arguments") or {})


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_options: dict[str, Any] = field(default_factory=dict)
    # Whether the last message is the beginning of the reply, which the model goes on with.
    prefilled: bool = False


Prompt = Conversation | str | list[int]


def prompt_key(prompt: Prompt) -> bytes:
    return _digest(prompt.messages if isinstance(prompt, Conversation) else prompt)


def reply_key(content: str, tool_calls: list[ToolCall]) -> bytes:
    """Appended to `prompt_key`, it makes the key by which a rollout posted as text finds its sample."""
    return _digest([content, [[call.name, call.arguments] for call in tool_calls]])


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).digest()


class Chat:
    def __init__(self, tokenizer: Any, context_length: int, configured_ends: Iterable[int] = ()) -> None:
        """`configured_ends` are the tokens at which the model's own files tell an engine to stop."""
        self.tokenizer, self._context_length = tokenizer, context_length
        self._configured_ends = frozenset(configured_ends)
        self._token_texts: dict[int, str] = {}
        known = known_rules(tokenizer)
        self.response_template = known or fitting_rules(tokenizer)
        # Rules that merely fit are proven for calls alone, so other replies stay plain text.
        self.parses_all_replies = known is not None

    def with_template(self, template: str) -> "Chat":
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template, tokenizer.response_template = template, None
        return Chat(tokenizer, self._context_length, self._configured_ends)

    @property
    def writes_tool_calls(self) -> bool:
        return "tool_calls" in (self.response_template or {}).get("fields", {})

    def opens_reasoning(self, prompt_text: str) -> bool:
        fields = (self.response_template or {}).get("fields", {})
        marker = next((fields[name].get("open") for name in REASONING_FIELDS if name in fields), None)
        return prompt_text.rstrip().endswith((marker or _THINK).rstrip())

    def prompt(self, prompt: Prompt) -> list[int]:
        match prompt:
            case Conversation():
                tokens = self._encode(self.render(prompt, add_generation_prompt=not prompt.prefilled))
            case str():
                tokens = self._encode(prompt, add_special_tokens=True)
            case list():
                tokens = prompt
        if len(tokens) > 2 * self._context_length:
            raise ContextOverflow(
                f"This model's maximum context length is {self._context_length} tokens, "
                "but the prompt has more than twice that"
            )
        if not tokens or min(tokens) < 0 or max(tokens) >= self._vocabulary:
            raise InvalidInput("the prompt is empty, or holds a token id that the model does not have")
        return tokens

    def completion(self, messages: list[Message], content: str, reasoning: str) -> list[int]:
        """The tokens of a finished reply that was not sampled here."""
        # Without reasoning the template is left out, since it could add or drop reasoning tags.
        if not reasoning:
            return [*self._encode(content), self.end_of_turn]
        reply = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        return self.turn(Conversation(messages), reply)

    def turn(self, conversation: Conversation, reply: Message) -> list[int]:
        """The tokens that the template puts after this prompt for this reply, up to the end of the turn."""
        reasoning, calls = reply.get("reasoning_content", ""), reply.get("tool_calls", [])
        messages = [*conversation.messages, reply | ({"thinking": reasoning} if reasoning else {})]
        before = self.render(conversation, add_generation_prompt=True)
        whole = self.render(replace(conversation, messages=messages), add_generation_prompt=False)
        text, opened = whole.removeprefix(before), before.rstrip().endswith(_THINK)
        parts = [
            reasoning,
            *_THINK_TAG.split(reply["content"]),
            *(call["function"]["name"] for call in calls),
        ]
        parts += [END_THINK] if opened else []
        if not (whole.startswith(before) and all(part.strip() in text for part in parts)):
            # Many templates drop a finished turn's reasoning, though their prompt opens a block for it.
            if calls or (reasoning and not opened):
                raise InvalidInput(
                    "the model's chat template cannot render this reply's reasoning or tool calls"
                )
            text = reply["content"]
            if opened and END_THINK in text:
                text = text.lstrip().removeprefix(_THINK).lstrip()
            elif opened:
                text = f"{reasoning}\n{END_THINK}\n\n{text}"
        body, end, _ = text.rpartition(self.token_text(self.end_of_turn))
        return [*self._encode(body if end else text.rstrip()), self.end_of_turn]

    def token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = str(self.tokenizer.decode([token]))
        return self._token_texts[token]

    def without_end_tokens(self, text: str) -> str:
        for end in self._end_texts:
            text = text.replace(end, "")
        return text

    def split_at_special_tokens(self, text: str) -> list[str | int]:
        """Stretches of text, and the ids of the special tokens between them."""
        special = self._special_tokens
        pattern = "|".join(map(re.escape, sorted(filter(text.__contains__, special), key=len, reverse=True)))
        pieces = re.split(f"({pattern})", text) if pattern else [text]
        return [special.get(piece, piece) for piece in pieces if piece]

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        """As llguidance has it, which counts added tags such as <think> too."""
        return {
            token.content: number
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special or re.fullmatch("<.*>", token.content)
        }

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a sample."""
        return self._configured_ends | {self.end_of_turn, self.tokenizer.eos_token_id} - {None}

    @cached_property
    def _end_texts(self) -> set[str]:
        return {self.token_text(self.end_of_turn), self.tokenizer.eos_token, self.tokenizer.pad_token} - {
            None
        }

    @cached_property
    def _vocabulary(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def end_of_turn(self) -> int:
        """The special token that the template puts after a reply, which need not be the tokenizer's EOS."""
        if self.tokenizer.chat_template:
            exchange = [
                {"role": "user", "content": "Question"},
                {"role": "assistant", "content": "The reply"},
            ]
            rendered = self.render(Conversation(exchange), add_generation_prompt=False)
            added = self.tokenizer.added_tokens_decoder
            for token in self._encode(rendered.rpartition("The reply")[2]):
                if token in added and added[token].special:
                    return token
        return int(self.tokenizer.eos_token_id)

    def render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        if not self.tokenizer.chat_template:
            raise InvalidInput(
                "the model has no chat template: use /v1/completions, an instruction-tuned model, "
                "or a run with the option chat_template"
            )
        if conversation.tools and not self.writes_tool_calls:
            raise InvalidInput(
                "tools: neither transformers nor trl knows how this model writes tool calls; "
                'give its run the option chat_template, such as "qwen3_instruct_2507"'
            )
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    conversation.messages,
                    tools=conversation.tools or None,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=conversation.prefilled,
                    **conversation.template_options,
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InvalidInput(f"the model's chat template refuses these messages: {error}") from None

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenising megabytes takes a minute, so stop once there are twice as many tokens as fit."""
        size = 16 * self._context_length
        while True:
            tokens = self.tokenizer.encode(text[:size], add_special_tokens=add_special_tokens, verbose=False)
            if size >= len(text) or len(tokens) > 2 * self._context_length:
                return list(tokens)
            size *= 2
