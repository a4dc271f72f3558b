"""Reads a chat template and prints trl's rules for parsing its replies, or null. Both are JSON."""

import json
import sys
from types import SimpleNamespace
from typing import Any

from trl.chat_template_utils import add_response_schema


def response_template_for(chat_template: object) -> Any:
    # trl reads nothing else of a tokenizer.
    tokenizer: Any = SimpleNamespace(chat_template=chat_template)
    try:
        return add_response_schema(tokenizer).response_template
    except ValueError:  # It does not know this template.
        return None


if __name__ == "__main__":
    print(json.dumps(response_template_for(json.load(sys.stdin))))
