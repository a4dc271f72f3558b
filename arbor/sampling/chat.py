"""A model's tokenizer and chat template."""

import hashlib
import json
from functools import cached_property
from typing import Any

import jinja2

from arbor.errors import InvalidInput

Message = dict[str, Any]


def content_key(messages: list[Message], text: str) -> bytes:
    """Equal for a posted item and a recorded sample exactly when their messages and text are."""
    return hashlib.blake2b(json.dumps([messages, text], sort_keys=True).encode(), digest_size=16).digest()


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def prompt(self, messages: list[Message]) -> list[int]:
        tokens = self._encode(self._render(messages, add_generation_prompt=True))
        if not tokens:
            raise InvalidInput("the model's chat template makes an empty prompt of these messages")
        return tokens

    def completion(self, text: str) -> list[int]:
        """The tokens of a finished reply. Rendering it with the template could add or drop reasoning tags."""
        return [*self._encode(text), self.end_of_turn]

    def token_text(self, token: int) -> str:
        return str(self._tokenizer.decode([token]))

    @cached_property
    def end_of_turn(self) -> int:
        """The special token that the template puts after a reply, which need not be the tokenizer's EOS."""
        exchange = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "The reply"}]
        after = self._encode(self._render(exchange, add_generation_prompt=False).rpartition("The reply")[2])
        added = self._tokenizer.added_tokens_decoder
        return next((token for token in after if token in added and added[token].special), None) or int(
            self._tokenizer.eos_token_id
        )

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=add_generation_prompt
                )
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InvalidInput(f"the model's chat template refuses these messages: {error}") from None

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
