"""Writing the Responses API's output items. A whole response is the last event of its stream."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from arbor.api.openai.delivery import Json, Writer, token_logprobs
from arbor.api.openai.response_items import ItemKind, item_id
from arbor.api.openai.response_tools import CUSTOM_INPUT, CustomTool, DeclaredTool
from arbor.chat.conversation import ParsedToolCall
from arbor.sampling.requests import ChoiceDelta, Response


class ResponseWriter(Writer):
    def __init__(
        self, response_id: str, echoed: Json, tools: Mapping[str, DeclaredTool], wants_logprobs: bool
    ) -> None:
        self._head = echoed | {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
        }
        self._id, self._tools, self._wants_logprobs = response_id, tools, wants_logprobs
        self._items = Counter[ItemKind]()
        self._numbers = itertools.count()
        self._output: list[Json] = []
        # The text part of the last output item, or None once that part is finished.
        self._part: Json | None = None
        self._logprobs: list[Json] = []

    def whole(self, response: Response) -> Json:
        *_, last = self.end(response)
        return dict(last["response"])

    def delta(self, delta: ChoiceDelta) -> Iterator[Json]:
        if delta.span.start == 0:
            self._head |= delta.version.fields
            for kind in ("created", "in_progress"):
                yield self._event(kind, response=self._head | {"status": "in_progress", "output": []})
        if self._wants_logprobs:
            self._logprobs += token_logprobs(delta)
        if delta.reply.reasoning:
            yield from self._write_text("reasoning_text", delta.reply.reasoning)
        if delta.reply.content:
            yield from self._write_text("output_text", delta.reply.content)

    def end(self, response: Response) -> Iterator[Json]:
        (delta,) = response.last_deltas
        yield from self.delta(delta)
        if not response.choices[0].reply.content and not delta.reply.tool_calls:
            yield from self._write_text("output_text", "")
        yield from self._close_text()
        for call_id, call in zip(delta.call_ids, delta.reply.tool_calls, strict=True):
            yield from self._write_call(call_id, call)

        cut_off = delta.generation.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        reasoning = delta.chat.tokenizer.encode(response.choices[0].reply.reasoning, add_special_tokens=False)
        usage = {
            "input_tokens": response.prompt_tokens,
            "input_tokens_details": {"cached_tokens": response.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": response.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(reasoning), response.completion_tokens)},
            "total_tokens": response.prompt_tokens + response.completion_tokens,
        }
        ending = {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        }
        yield self._event(status, response=self._head | ending | {"output": self._output, "usage": usage})

    def _write_text(self, kind: str, text: str) -> Iterator[Json]:
        if not self._part or self._part["type"] != kind:
            yield from self._close_text()
            self._part = {"type": kind, "text": ""}
            if kind == "output_text":
                self._part |= {"annotations": [], "logprobs": []}
                yield from self._open_item("msg", {"type": "message", "role": "assistant", "content": []})
            else:
                yield from self._open_item("rs", {"type": "reasoning", "summary": [], "content": []})
            yield self._item_event("content_part.added", content_index=0, part=self._part)
        self._part["text"] += text
        yield self._item_event(f"{kind}.delta", content_index=0, delta=text, logprobs=[])

    def _close_text(self) -> Iterator[Json]:
        if part := self._part:
            self._part = None
            if part["type"] == "output_text":
                part["logprobs"], self._logprobs = self._logprobs, []
            yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._finish_item(content=[part])

    def _write_call(self, call_id: str, call: ParsedToolCall) -> Iterator[Json]:
        declared = self._tools.get(call.name)
        item = {"call_id": call_id, "name": declared.tool.name if declared else call.name}
        if declared and declared.namespace:
            item["namespace"] = declared.namespace.name
        kind, field, text = "function_call", "arguments", json.dumps(call.arguments)
        if declared and isinstance(declared.tool, CustomTool):
            given = call.arguments.get(CUSTOM_INPUT) if isinstance(call.arguments, dict) else None
            kind, field, text = "custom_tool_call", "input", given if isinstance(given, str) else text
        yield from self._open_item("fc", item | {"type": kind, field: ""})
        yield self._item_event(f"{kind}_{field}.delta", delta=text)
        yield self._item_event(f"{kind}_{field}.done", name=item["name"], **{field: text})
        yield self._finish_item(**{field: text})

    def _open_item(self, kind: ItemKind, item: Json) -> Iterator[Json]:
        self._output.append(
            item | {"id": item_id(kind, self._id, self._items[kind]), "status": "in_progress"}
        )
        self._items[kind] += 1
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _finish_item(self, **fields: Any) -> Json:
        self._output[-1] |= fields | {"status": "completed"}
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        """Make a numbered event. Later events change its objects, so encode it before making the next."""
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
