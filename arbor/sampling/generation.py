"""SGLang's /generate: what is sent, and what comes back, whole or streamed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from arbor.errors import ArborError, InvalidInput

# A logprob and its token. The third part, the token's text, is never asked for.
Scored = tuple[float, int, str | None]


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = -1
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    json_schema: str | None = None
    sampling_seed: int | None = None
    top_logprobs: int = 0
    # How many of the prompt's last tokens are scored. Its first never is.
    scored_prompt_tokens: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_k == 1

    @property
    def scoring_temperature(self) -> float:
        """Workers leave the logprobs of greedy samples unscaled."""
        return 1.0 if self.greedy else self.temperature

    @property
    def depends_on_output(self) -> bool:
        """Whether a worker treats tokens differently for having generated them, rather than read them."""
        penalties = self.frequency_penalty, self.presence_penalty, self.repetition_penalty
        return self.json_schema is not None or penalties != (0, 0, 1)


class _FinishReason(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(msgspec.Struct):
    weight_version: str
    finish_reason: _FinishReason | None = None
    cached_tokens: int = 0
    output_token_logprobs: list[Scored] | None = None
    output_top_logprobs: list[list[Scored]] | None = None
    # Both begin with the token before the first scored one, which has nulls.
    input_token_logprobs: list[tuple[float | None, int, str | None]] | None = None
    input_top_logprobs: list[list[Scored] | None] | None = None


class _Chunk(msgspec.Struct):
    meta_info: _MetaInfo | None = None
    error: Any = None


@dataclass
class Generation:
    """One completion, as it grows. With `on_progress` it is streamed, and that is called after each chunk."""

    prompt: list[int]
    decoding: Decoding
    on_progress: Callable[["Generation"], None] | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[Scored]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[list[Scored]] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def resumable(self) -> bool:
        return not (self.tokens and self.decoding.depends_on_output)

    def request(self, adapter: str | None, seed: int | None) -> dict[str, Any]:
        """The body that asks for the rest of it."""
        left = self.decoding.max_new_tokens - len(self.tokens)
        params = vars(replace(self.decoding, max_new_tokens=left, sampling_seed=seed)).copy()
        scored = params.pop("scored_prompt_tokens")
        return {
            "input_ids": self.prompt + self.tokens,
            "logprob_start_len": len(self.prompt) - 1 - scored if scored else -1,
            "top_logprobs_num": params.pop("top_logprobs"),
            "sampling_params": {name: value for name, value in params.items() if value is not None},
            "return_logprob": True,
            "lora_path": adapter,
            "stream": self.on_progress is not None,
        }

    def receive(self, payload: bytes, weight_version: str) -> None:
        """Add a whole reply, or one event of a stream."""
        chunk = msgspec.json.decode(payload, type=_Chunk)
        if not (meta := chunk.meta_info):
            refused = isinstance(chunk.error, dict) and chunk.error.get("code") == 400
            raise (InvalidInput if refused else ArborError)(
                f"the worker gave up on the sample: {chunk.error}"
            )
        finish = meta.finish_reason
        if finish and finish.type == "abort":
            kind = InvalidInput if finish.status_code == 400 else ArborError
            raise kind(f"the worker aborted the sample: {finish.message}")
        if meta.weight_version != weight_version:
            raise ArborError(f"a worker holds the weights {meta.weight_version}, not {weight_version}")
        if not self.tokens:
            self.cached_tokens = meta.cached_tokens
            self.prompt_logprobs = [x for x, _, _ in meta.input_token_logprobs or [] if x is not None]
            self.prompt_top_logprobs = [top or [] for top in meta.input_top_logprobs or []][1:]
        scored = meta.output_token_logprobs or []
        self.tokens += [token for _, token, _ in scored]
        self.logprobs += [logprob for logprob, _, _ in scored]
        self.top_logprobs += meta.output_top_logprobs or [[] for _ in scored]
        if finish:
            self.finish_reason = "length" if finish.type == "length" else "stop"
        elif self.on_progress:
            self.on_progress(self)
