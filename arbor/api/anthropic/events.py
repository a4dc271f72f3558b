"""Writing a reply as Anthropic's content blocks, whole or as a stream's events."""

import json
from collections.abc import Iterator

from arbor.api.failures import anthropic_error
from arbor.api.openai.delivery import Json, Writer
from arbor.errors import ArborError
from arbor.sampling.requests import ChoiceDelta, Response

# Clients send a thinking block back only if it is signed. Arbor never checks the signature.
_SIGNATURE = "arbor"


class MessageWriter(Writer):
    last_line = ""

    def __init__(self, message_id: str, model: str) -> None:
        self._head: Json = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._started = False
        self._blocks = 0
        # The type of the content block that is being written, or None between blocks.
        self._open_type: str | None = None

    def whole(self, response: Response) -> Json:
        (choice,) = response.choices
        reply = choice.reply
        content: list[Json] = []
        if reply.reasoning:
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
        if reply.content or not reply.tool_calls:
            content.append({"type": "text", "text": reply.content})
        content += self._tool_uses(choice)
        return self._message(choice) | _stop_fields(choice) | {"content": content, "usage": _usage(response)}

    def delta(self, delta: ChoiceDelta) -> Iterator[Json]:
        if not self._started:
            self._started = True
            usage = {"input_tokens": len(delta.generation.prompt), "output_tokens": 0}
            unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": self._message(delta) | unfinished}
        for kind, text in (("thinking", delta.reply.reasoning), ("text", delta.reply.content)):
            if text:
                yield from self._write(kind, text)

    def end(self, response: Response) -> Iterator[Json]:
        (last,) = response.last_deltas
        (choice,) = response.choices
        yield from self.delta(last)
        if not choice.reply.content and not choice.reply.tool_calls:
            yield from self._write("text", "")
        for use in self._tool_uses(choice):
            yield from self._start_block(use | {"input": {}})
            yield self._block_delta({"type": "input_json_delta", "partial_json": json.dumps(use["input"])})
        yield from self._close_block()
        yield {"type": "message_delta", "delta": _stop_fields(choice), "usage": _usage(response)}
        yield {"type": "message_stop"}

    def failure(self, error: ArborError) -> Json:
        return anthropic_error(error.status, str(error))

    def _message(self, choice: ChoiceDelta) -> Json:
        return self._head | choice.version.fields

    def _tool_uses(self, choice: ChoiceDelta) -> list[Json]:
        return [
            {"type": "tool_use", "id": call_id, "name": call.name, "input": call.arguments}
            for call_id, call in zip(choice.call_ids, choice.reply.tool_calls, strict=True)
        ]

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._open_type != kind:
            signature = {"signature": ""} if kind == "thinking" else {}
            yield from self._start_block({"type": kind, kind: ""} | signature)
        yield self._block_delta({"type": f"{kind}_delta", kind: text})

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._close_block()
        self._open_type = block["type"]
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}

    def _block_delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._blocks, "delta": delta}

    def _close_block(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            yield self._block_delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._blocks}
            self._open_type = None
            self._blocks += 1


def _stop_fields(choice: ChoiceDelta) -> Json:
    sequence = choice.stop_string
    if choice.generation.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if choice.reply.tool_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}


def _usage(response: Response) -> Json:
    """The token counts. Cached tokens count as ordinary input, since Arbor caches without being asked."""
    return {"input_tokens": response.prompt_tokens, "output_tokens": response.completion_tokens}
