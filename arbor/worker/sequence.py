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

# Each running sequence has a *lane*: its row in the tables that a whole batch is read from.
MAX_BATCH = 256
# The lane of padding, and of sequences that wait.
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
    # As in SGLang with llguidance, this takes Lark too.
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
    # The prompt is scored after this token. With -1, it is not.
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    lora_path: str | None = None
    stream: bool = False
    # The highest goes first.
    priority: int = 0


@dataclass(eq=False)
class Sequence:
    request: GenerateRequest
    adapter: Adapter
    reply: Future[dict[str, Any]]
    matcher: Matcher | None = None
    # For a stream: gets each token but the last, which is in the reply.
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
        # In the order of work: by priority, and then by age.
        self.precedence = -self.request.priority, self.serial
        # A generator of its own makes a seeded sequence independent of its batch.
        self.random = random.Random(self.params.sampling_seed)

    def phases(self) -> dict[str, tuple[float, float]]:
        """When each began and ended, for a sequence that has just finished."""
        return {
            "prefill": (self.arrived_at, self.first_token_at),
            "decode": (self.first_token_at, time.time()),
        }

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.input_ids) :].tolist()

    @property
    def tokens_to_reserve(self) -> int:
        """Without `max_tokens` a request asks for the whole context, and would keep all others out."""
        return min(self.params.max_new_tokens - len(self.logprobs), _TOKENS_RESERVED_AHEAD)


# The sequences whose next token can be drawn after a forward pass, and a row of logits for each.
Ready = tuple[list[Sequence], Tensor]
