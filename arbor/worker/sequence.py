"""A request to generate, and the state of its completion while it is decoded."""

import itertools
import random
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from arbor.modeling.adapters import Adapter
from arbor.modeling.grammars import Matcher

# The most sequences that run at once. Each has a *lane*: its row in the tables of per-sequence state.
MAX_BATCH = 256
# An extra row of the per-sequence tables, used by padding and by sequences that are not running.
SPARE_LANE = MAX_BATCH
_TOKENS_RESERVED_AHEAD = 256


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: Annotated[int, Field(ge=1)] = 128
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    # A grammar for the output. Despite SGLang's name for this field, its syntax is llguidance's Lark.
    ebnf: str | None = None
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    sampling_seed: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_k == 1


class GenerateRequest(BaseModel):
    input_ids: Annotated[list[int], Field(min_length=1)]
    sampling_params: SamplingParams = SamplingParams()
    top_logprobs_num: Annotated[int, Field(ge=0)] = 0
    # The prompt's tokens after this index get logprobs. With -1, the prompt is not scored.
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    lora_path: str | None = None
    stream: bool = False
    # Requests with a higher priority are worked on first.
    priority: int = 0


@dataclass(eq=False)
class Sequence:
    request: GenerateRequest
    adapter: Adapter
    reply: Future[dict[str, Any]]
    matcher: Matcher | None = None
    # A stream's callback, which gets each token but the last. The last token comes in `reply`.
    listen: Callable[[dict[str, Any]], object] | None = None
    prompt_scores: dict[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=itertools.count().__next__)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[float, int]]] = field(default_factory=list)
    lane: int = SPARE_LANE
    cached_tokens: int | None = None
    arrived_at: float = field(default_factory=time.time)
    first_token_at: float = 0

    def __post_init__(self) -> None:
        self.params = self.request.sampling_params
        self.tokens = array("q", self.request.input_ids)
        # The key by which sequences are served: higher priority first, and then earlier arrival.
        self.precedence = -self.request.priority, self.serial
        # Each sequence has its own generator, so that a seed gives the same draws in any batch.
        self.random = random.Random(self.params.sampling_seed)

    def phases(self) -> dict[str, tuple[float, float]]:
        """The start and end times of prefill and decoding, for a sequence that has just finished."""
        return {
            "prefill": (self.arrived_at, self.first_token_at),
            "decode": (self.first_token_at, time.time()),
        }

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.input_ids) :].tolist()

    @property
    def tokens_to_reserve(self) -> int:
        """Cache room to keep for the completion. It is capped, as a request may ask for the whole context."""
        return min(self.params.max_new_tokens - len(self.logprobs), _TOKENS_RESERVED_AHEAD)


# The sequences whose next token can be drawn after a forward pass, and a row of logits for each.
Ready = tuple[list[Sequence], Tensor]
