"""Finding the rules by which transformers parses a model's replies, which it calls a response template."""

import contextlib
import copy
import re
from typing import Any

import jinja2

from arbor.sampling.models.without_torch import import_trl_templates

# A chat template with none of these words has no way to write anything but plain content.
_STRUCTURE = re.compile("tool|think|reason", re.IGNORECASE)


def known_rules(tokenizer: Any) -> dict[str, Any] | None:
    """The tokenizer's own, or trl's. None for plain text."""
    if not getattr(tokenizer, "response_template", None) and _STRUCTURE.search(str(tokenizer.chat_template)):
        with contextlib.suppress(ValueError):  # trl does not know this template.
            import_trl_templates().add_response_schema(tokenizer)
    rules = getattr(tokenizer, "response_template", None)
    return _keeping_whitespace(rules) if rules else None


def fitting_rules(tokenizer: Any) -> dict[str, Any] | None:
    """trl knows a template by its exact text, but its rules may read the calls of another too."""
    if "tool_calls" not in str(tokenizer.chat_template):
        return None
    for name, rules in vars(import_trl_templates()).items():
        if name.endswith("_template") and isinstance(rules, dict) and _reads_a_call(tokenizer, rules):
            return _keeping_whitespace(rules)
    return None


def _keeping_whitespace(rules: dict[str, Any]) -> dict[str, Any]:
    """trl strips an argument that is written as XML, which ruins code. Only its own line breaks must go."""
    rules = copy.deepcopy(rules)
    arguments = rules["fields"].get("tool_calls", {}).get("content_args", {})
    if arguments.get("value_parser") == {"name": "text"}:
        arguments["value_parser"]["args"] = {"strip": False}
        value = "(?P<value>.*?)"
        arguments["tag_pattern"] = arguments["tag_pattern"].replace(rf"\s*{value}\s*", rf"\n?{value}\n?")
    return rules


def _reads_a_call(tokenizer: Any, rules: dict[str, Any]) -> bool:
    """Whether these rules read a call that the tokenizer's template has written, and nothing else."""
    function = {"name": "probe", "arguments": {"city": "New York"}}
    question = {"role": "user", "content": "Question"}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError, KeyError):
        prompt = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template([question, reply], tokenize=False)
        parser = tokenizer.get_response_parser(rules, prefix=prompt)
        parser.feed(whole.removeprefix(prompt))
        message, _ = parser.finalize()
        calls = [call["function"] for call in message["tool_calls"]]
        return calls == [function] and not message.get("content", "").strip()
    return False
