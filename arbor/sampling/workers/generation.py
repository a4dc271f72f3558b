"""One completion that is asked of a worker: how it is to be drawn, and what has come of it so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

# SGLang's triple of a logprob, the token's id and the token's text. Arbor never asks for the text.
TokenLogprob = tuple[float, int, str | None]


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    # A grammar that the completion must follow, in llguidance's dialect of Lark.
    grammar: str | None = None
    sampling_seed: int | None = None
    top_logprobs: int = 0
    # How many tokens at the end of the prompt get logprobs. The prompt's first token can never have any.
    scored_prompt_tokens: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_k == 1

    @property
    def scoring_temperature(self) -> float:
        """The temperature of the reported logprobs. Workers leave a greedy sample's logprobs unscaled."""
        return 1.0 if self.greedy else self.temperature


@dataclass
class Generation:
    """One completion as it grows. If `on_progress` is set, it is streamed, with a call after each chunk."""

    prompt: list[int]
    decoding: Decoding
    on_progress: Callable[["Generation"], None] | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[TokenLogprob]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[list[TokenLogprob]] = field(default_factory=list)
    cached_tokens: int = 0
    # The start and end time of each phase in the worker, such as prefill, if the worker reports them.
    phases: dict[str, tuple[float, float]] = field(default_factory=dict)
    finish_reason: Literal["stop", "length"] | None = None

    def cut(self, length: int) -> None:
        """End the completion after `length` tokens, because a stop string ends there."""
        del self.tokens[length:], self.logprobs[length:], self.top_logprobs[length:]
        self.finish_reason = "stop"

    @property
    def resumable(self) -> bool:
        """Whether a retry can keep the tokens so far. A grammar's or penalty's state would be lost."""
        decoding = self.decoding
        penalties = decoding.frequency_penalty, decoding.presence_penalty, decoding.repetition_penalty
        return not self.tokens or (decoding.grammar is None and penalties == (0, 0, 1))


class Versions:
    """The names of the full weights that may answer a sample: those at its start, and any that follow."""

    def __init__(self, history: list[str]) -> None:
        self._history, self._first = history, len(history) - 1

    def __contains__(self, name: str) -> bool:
        return name in self._history[self._first :]

    @property
    def latest(self) -> str:
        return self._history[-1]
