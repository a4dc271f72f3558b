"""Running a chat template as transformers does, at a fraction of the cost for each message.

transformers copies the messages twice to make plain JSON of them, which these are already. Its sandbox then
looks for an attribute behind each `message.role`, fails, and only then reads the key.
"""

from functools import lru_cache
from typing import Any

import jinja2
from jinja2.runtime import LoopContext

from arbor.chat.conversation import Conversation, Message

_ATTRIBUTES_OF_A_DICT = frozenset(dir(dict))
_PLACES_IN_A_LOOP = frozenset(["first", "last", "index", "index0"])


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._special_tokens = tokenizer, tokenizer.special_tokens_map

    def render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        tools = conversation.tools or None
        messages = list(map(_with_both_names_for_reasoning, conversation.messages))
        if conversation.prefilled:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=True,
                    **conversation.template_options,
                )
            )
        return _compiled(self._tokenizer.get_chat_template(None, tools)).render(
            messages=messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            **{"documents": None} | self._special_tokens | conversation.template_options,
        )


def _with_both_names_for_reasoning(message: Message) -> Message:
    """gpt-oss's template reads `thinking`, which only recent releases of transformers fill in."""
    return {"thinking": message["reasoning_content"]} | message if "reasoning_content" in message else message


@lru_cache(64)
def _compiled(source: str) -> jinja2.Template:
    """The template in transformers' own sandbox, with its filters and functions."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox: Any = _compile_jinja_template("").environment.overlay()
    checked_attribute = sandbox.getattr

    def attribute(value: Any, name: str) -> Any:
        if type(value) is dict and name not in _ATTRIBUTES_OF_A_DICT:
            return value[name] if name in value else sandbox.undefined(obj=value, name=name)
        if type(value) is LoopContext and name in _PLACES_IN_A_LOOP:
            return getattr(value, name)
        return checked_attribute(value, name)

    sandbox.getattr = attribute
    template: jinja2.Template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # Each render copies these, which is slow for a ChainMap.
    return template
