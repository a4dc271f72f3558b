"""The rules by which transformers parses a model's replies into reasoning, content and tool calls."""

import asyncio
import functools
import json
import re
import threading
from typing import Any

from arbor.errors import ProcessFailed
from arbor.processes.sites import run_module

Rules = dict[str, Any]

# A chat template with none of these words has no way to write anything but plain content.
_STRUCTURE = re.compile("tool|think|reason", re.IGNORECASE)
_LOOKUP_SECONDS = 600
_one_lookup_at_a_time = threading.Lock()


class ResponseTemplate:
    """A tokenizer may bring its own rules. Otherwise trl may know them, which takes seconds to find out."""

    def __init__(self, tokenizer: Any) -> None:
        self._chat_template = tokenizer.chat_template
        self._rules: Rules | None = getattr(tokenizer, "response_template", None)
        self._known = bool(self._rules) or not _STRUCTURE.search(str(self._chat_template))
        self._loading = asyncio.Lock()

    def rules(self) -> Rules | None:
        """None if replies are plain text. This may block, so the event loop awaits `load` first."""
        if not self._known:
            with _one_lookup_at_a_time:
                self._rules, self._known = _ask_trl(json.dumps(self._chat_template)), True
        return self._rules

    async def load(self) -> None:
        async with self._loading:  # Or a burst of requests would block all of the server's threads.
            if not self._known:
                await asyncio.to_thread(self.rules)


@functools.lru_cache(maxsize=64)
def _ask_trl(chat_template: str) -> Rules | None:
    """In a process of its own, since trl imports torch."""
    lookup = run_module("arbor.modeling.trl_templates", stdin=chat_template, seconds=_LOOKUP_SECONDS)
    if lookup.returncode:
        raise ProcessFailed(f"trl could not be asked how this model writes its replies:\n{lookup.stderr}")
    rules: Rules | None = json.loads(lookup.stdout.splitlines()[-1])
    return rules
