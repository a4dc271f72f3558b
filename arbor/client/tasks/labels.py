"""How a task is named in reports, warnings and the dashboard."""

import json
from collections.abc import Mapping
from typing import Any

from arbor.client.evaluation.identity import text_of
from arbor.protocol.solving import one_line


def label_of(index: int, task: Any) -> str:
    """A task's number, counted from 1, and the start of its last message."""
    text = task.get("prompt", task.get("messages", task)) if isinstance(task, Mapping) else task
    if isinstance(text, list) and text and isinstance(text[-1], Mapping):
        text = text[-1].get("content", text)
    if isinstance(text, dict | list):
        text = json.dumps(text, skipkeys=True, ensure_ascii=False, default=text_of)
    return f"{index + 1}. {one_line(text if isinstance(text, str) else text_of(text))}"
