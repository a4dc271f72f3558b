"""The wire format of SGLang's /generate, whole or streamed. The built-in worker speaks it too.

Each choice is a request of its own. It then has its own seed, and SGLang does not deadlock on unloading an
adapter, as it does after a large `n`.
"""

from typing import Any, Literal

import msgspec

from arbor.errors import ArborError, InvalidInput
from arbor.sampling.workers.generation import Generation, TokenLogprob, Versions


class _FinishReason(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(msgspec.Struct):
    weight_version: str
    finish_reason: _FinishReason | None = None
    cached_tokens: int = 0
    # The start and end time of each phase of the request, for traces. Only the built-in worker sends them.
    phases: dict[str, tuple[float, float]] | None = None
    output_token_logprobs: list[TokenLogprob] | None = None
    output_top_logprobs: list[list[TokenLogprob]] | None = None
    # The prompt's logprobs. The first entry is for the token before the first scored token, and is null.
    input_token_logprobs: list[tuple[float | None, int, str | None]] | None = None
    input_top_logprobs: list[list[TokenLogprob] | None] | None = None


class _ReplyOrEvent(msgspec.Struct):
    meta_info: _MetaInfo | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_ReplyOrEvent).decode


def request(generation: Generation, adapter: str | None, seed: int | None, priority: int) -> dict[str, Any]:
    """The body of a /generate request. Tokens sampled in earlier attempts are sent as part of the prompt."""
    left = generation.decoding.max_new_tokens - len(generation.tokens)
    params = vars(generation.decoding) | {"max_new_tokens": left, "sampling_seed": seed}
    params["ebnf"] = params.pop("grammar")
    scored = params.pop("scored_prompt_tokens")
    return {
        "input_ids": generation.prompt + generation.tokens,
        "logprob_start_len": len(generation.prompt) - 1 - scored if scored else -1,
        "top_logprobs_num": params.pop("top_logprobs"),
        "sampling_params": {name: value for name, value in params.items() if value is not None},
        "return_logprob": True,
        "lora_path": adapter,
        "priority": priority,
        "stream": generation.on_progress is not None,
    }


def receive_events(generation: Generation, versions: Versions, events: list[bytes]) -> None:
    """Add the events of a stream that have arrived together, and report them as one step of progress."""
    for event in events:
        receive(generation, versions, event)
    if generation.on_progress and not generation.finish_reason:
        generation.on_progress(generation)


def receive(generation: Generation, versions: Versions, payload: bytes) -> None:
    """Add a worker's whole reply, or one event of its streamed reply, to the generation."""
    chunk = _decode(payload)
    if not (meta := chunk.meta_info):
        refused = isinstance(chunk.error, dict) and chunk.error.get("code") == 400
        raise (InvalidInput if refused else ArborError)(f"the worker gave up on the sample: {chunk.error}")
    finish = meta.finish_reason
    if finish and finish.type == "abort":
        kind = InvalidInput if finish.status_code == 400 else ArborError
        raise kind(f"the worker aborted the sample: {finish.message}")
    if meta.weight_version not in versions:
        raise ArborError(f"a worker holds the weights {meta.weight_version}, not {versions.latest}")
    if not generation.tokens:
        generation.cached_tokens = meta.cached_tokens
        generation.prompt_logprobs = [x for x, _, _ in meta.input_token_logprobs or [] if x is not None]
        generation.prompt_top_logprobs = [top or [] for top in meta.input_top_logprobs or []][1:]
    scored = meta.output_token_logprobs or []
    generation.tokens += [token for _, token, _ in scored]
    generation.logprobs += [logprob for logprob, _, _ in scored]
    generation.top_logprobs += meta.output_top_logprobs or [[] for _ in scored]
    if finish:
        generation.phases = meta.phases or {}
        generation.finish_reason = "length" if finish.type == "length" else "stop"
