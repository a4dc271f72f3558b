"""Rendering a conversation with a chat template, and refusing what the template would silently drop."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from arbor.chat.conversation import Conversation, make_message
from arbor.chat.features import FEATURES, FOLLOW_UP, RESULT, Feature
from arbor.chat.jinja import Renderer
from arbor.chat.rewrites import Rewrite, developer_as_system, with_results_paired
from arbor.errors import InvalidInput


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._renderer = Renderer(tokenizer)
        self.source = str(tokenizer.chat_template or "")

    def render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        if not self.source:
            raise InvalidInput(
                "the model has no chat template: use /v1/completions, an instruction-tuned model, "
                "or a run with the option chat_template"
            )
        rewrites, lacking = self._abilities
        conversation = developer_as_system(conversation)
        for feature in lacking:
            if any(feature.needed_by(message, place) for place, message in enumerate(conversation.messages)):
                raise InvalidInput(f"the model's chat template cannot write {feature.name}")
        return self._apply(with_results_paired(conversation), rewrites, add_generation_prompt)

    @cached_property
    def _abilities(self) -> tuple[list[Rewrite], list[Feature]]:
        """The message conversions that the chat template needs, and the features it lacks even with them."""
        rewrites: list[Rewrite] = []
        lacking = []
        for feature in FEATURES:
            for candidate in [rewrites, *([rewrite, *rewrites] for rewrite in feature.rewrites)]:
                if self._writes(feature, candidate):
                    rewrites = candidate
                    break
            else:
                lacking.append(feature)
        return rewrites, lacking

    def _writes(self, feature: Feature, rewrites: list[Rewrite]) -> bool:
        """Whether the template renders all of the feature's test conversation, converted by `rewrites`."""
        example = feature.example
        with suppress(InvalidInput):
            text = self._apply(example, rewrites, add_generation_prompt=False)
            # The template must also accept messages after a tool's result.
            if example.messages[-1]["role"] == "tool":
                later = [make_message("assistant", FOLLOW_UP), make_message("user", FOLLOW_UP)]
                self._apply(
                    replace(example, messages=example.messages + later), rewrites, add_generation_prompt=True
                )
            if feature.ends_like:
                prompts = (self._apply(each, rewrites, True) for each in (example, feature.ends_like))
                if len({prompt.rpartition(RESULT)[2] for prompt in prompts}) > 1:
                    return False
            return all(word in text for word in feature.words)
        return False

    def _apply(self, conversation: Conversation, rewrites: list[Rewrite], add_generation_prompt: bool) -> str:
        for rewrite in rewrites:
            conversation = rewrite(conversation)
        try:
            return self._renderer.render(conversation, add_generation_prompt)
        except Exception as error:  # A template is a program, and can raise any error.
            raise InvalidInput(f"the model's chat template refuses these messages: {error}") from None
