"""One completion that is asked of a worker: how it is to be drawn, and what has come of it so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

# A logprob and its token. The third part, the token's text, is never asked for.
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
    # In llguidance's dialect of Lark.
    grammar: str | None = None
    sampling_seed: int | None = None
    top_logprobs: int = 0
    # How many of the prompt's last tokens are scored. Its first never is.
    scored_prompt_tokens: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_k == 1

    @property
    def scoring_temperature(self) -> float:
        """The temperature at which logprobs are reported. Workers do not scale those of greedy samples."""
        return 1.0 if self.greedy else self.temperature


@dataclass
class Generation:
    """One completion, as it grows. With `on_progress` it is streamed, and that is called after each chunk."""

    prompt: list[int]
    decoding: Decoding
    on_progress: Callable[["Generation"], None] | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[TokenLogprob]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[list[TokenLogprob]] = field(default_factory=list)
    cached_tokens: int = 0
    # When each began and ended, if the worker says.
    phases: dict[str, tuple[float, float]] = field(default_factory=dict)
    finish_reason: Literal["stop", "length"] | None = None

    def cut(self, length: int) -> None:
        """End it after so many tokens, which complete a stop string."""
        del self.tokens[length:], self.logprobs[length:], self.top_logprobs[length:]
        self.finish_reason = "stop"

    @property
    def resumable(self) -> bool:
        """Whether another worker can continue it. A grammar's or a penalty's state dies with its worker."""
        decoding = self.decoding
        penalties = decoding.frequency_penalty, decoding.presence_penalty, decoding.repetition_penalty
        return not self.tokens or (decoding.grammar is None and penalties == (0, 0, 1))
