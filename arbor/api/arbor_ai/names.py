"""The prefixes that DSPy puts before a model's name."""

import re

# `openai/` is also a publisher on the hub, as in openai/gpt-oss-20b, and must then stay.
_PREFIX = re.compile(r"^(openai/)?arbor:|^openai/(?=.*/|(grpo|ftjob)-)")


def bare_model_name(name: str) -> str:
    return _PREFIX.sub("", name)
