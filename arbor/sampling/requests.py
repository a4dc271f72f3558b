"""A request for completions, and its answer."""

from dataclasses import dataclass, field
from typing import Any

from arbor.sampling.models.chat import Chat
from arbor.sampling.models.conversation import Prompt
from arbor.sampling.models.grammar import ReplyRules
from arbor.sampling.models.parsing import Reply
from arbor.sampling.workers.generation import Generation


@dataclass(frozen=True)
class SampleRequest:
    id: str
    model: str
    # Each gets `n` choices.
    prompts: list[Prompt]
    n: int = 1
    max_tokens: int | None = None
    seed: int | None = None
    # The fields of `Decoding` that the request sets.
    decoding: dict[str, Any] = field(default_factory=dict)
    rules: ReplyRules = field(default_factory=ReplyRules)
    min_version: int = 0
    episode: str | None = None
    user: str | None = None
    # Whether a base model's name must mean the base model, even while a new run stands in for it.
    frozen: bool = False
    # Whether a repeat of the request has the same id, and so must get the same samples.
    repeatable: bool = False

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def sample_id(self, choice: int) -> str:
        return f"{self.id}:{choice}"


@dataclass(frozen=True)
class ChoiceDelta:
    """What is new of one choice: the whole of it, unless it is streamed."""

    index: int
    reply: Reply
    generation: Generation
    # Which of the generation's tokens are new.
    span: slice
    chat: Chat
    policy_version: int


@dataclass(frozen=True)
class Response:
    choices: list[ChoiceDelta]
    # For a stream, what has not been given of each choice yet.
    last_deltas: list[ChoiceDelta]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
