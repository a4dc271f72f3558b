"""The types of a sampling request and its response, which all the HTTP APIs are translated to and from."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from arbor.chat.chat import Chat
from arbor.chat.conversation import Message, Prompt, make_message
from arbor.chat.grammar import ReplyRules
from arbor.chat.parsing import Reply
from arbor.config.basics import Quantization
from arbor.protocol.episodes import EpisodeName
from arbor.sampling.workers.generation import Generation

# The length of the random half of a response's id. The other half is a digest of the request.
DIGEST_LENGTH = 16
# Reading this many sampled tokens, or writing them with their logprobs, takes about a millisecond.
BRIEF_TOKENS = 512


def part_id(prefix: str, response_id: str, *place: int) -> str:
    """An id for a tool call in a response. A repeated request gets the same id."""
    return f"{prefix}_{hashlib.blake2b(f'{response_id}{place}'.encode(), digest_size=12).hexdigest()}"


@dataclass(frozen=True)
class SampleRequest:
    id: str
    model: str
    # The prompts, each of which gets `n` choices.
    prompts: list[Prompt]
    n: int = 1
    max_tokens: int | None = None
    seed: int | None = None
    # The fields of `Decoding` that the request sets.
    decoding: dict[str, Any] = field(default_factory=dict)
    rules: ReplyRules = field(default_factory=ReplyRules)
    min_version: int = 0
    episode: EpisodeName | None = None
    # Whether the request came to an episode's own URL, which lets the run override its sampling settings.
    at_address: bool = False
    # For a call to one of the episode's helpers and not to its policy, the model that the call names.
    helper: str | None = None
    user: str | None = None
    # Whether a repeat of the request has the same id, and so must get the same samples.
    repeatable: bool = False
    # How often an SDK has sent this call of an episode before, if the SDK says.
    retries: int | None = None
    # Whether later requests may name the response instead of repeating it, so that it must be kept.
    may_be_referred_to: bool = False
    # Whether an alias that keeps its replies for feedback may keep this one.
    may_be_kept: bool = True
    call_prefix: str = "call"
    # How to hold the model, if it is neither a run nor an adapter. Those have their own way.
    quantization: Quantization | None = None
    # Whether the prompts are known to be so short that the event loop may work through them itself.
    is_brief: bool = False
    # Whether new full weights may take over in mid-reply, as for the rollouts of Arbor's own loop. Training
    # weighs each token by the logprob that it was drawn with, whichever version drew it.
    may_span_versions: bool = False

    @property
    def stem(self) -> str:
        """The request's id without its random end. It hashes the content, so an SDK's retry has the same."""
        return self.id[:-DIGEST_LENGTH]

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def sample_id(self, choice: int) -> str:
        return f"{self.id}:{choice}"


class ServedVersion(NamedTuple):
    """Which weights gave a reply: their training step and, under an alias, its version."""

    policy: int
    alias: int | None = None

    @property
    def fields(self) -> dict[str, int]:
        """The fields by which a response names its weights."""
        return {"policy_version": self.policy} | ({"alias_version": self.alias} if self.alias else {})


@dataclass(frozen=True)
class ChoiceDelta:
    """The new part of one choice in a stream, or the whole choice if it is not streamed."""

    index: int
    reply: Reply
    generation: Generation
    # The range of the completion's tokens that this streamed chunk adds.
    span: slice
    chat: Chat
    version: ServedVersion
    # An id for each of the reply's tool calls.
    call_ids: list[str] = field(default_factory=list)
    stop_string: str | None = None

    @property
    def size(self) -> int:
        return (1 + int(self.span.stop - self.span.start)) * (1 + self.generation.decoding.top_logprobs)

    @property
    def message(self) -> Message:
        """The reply in the form that it takes when a client sends it back."""
        calls = [
            {"id": call_id, "type": "function", "function": vars(call)}
            for call_id, call in zip(self.call_ids, self.reply.tool_calls, strict=True)
        ]
        return make_message(
            "assistant", self.reply.content, reasoning_content=self.reply.reasoning, tool_calls=calls
        )


def are_brief(deltas: list[ChoiceDelta]) -> bool:
    """Whether the event loop may write these itself. Each of a token's alternatives counts as a token."""
    return sum(delta.size for delta in deltas) <= BRIEF_TOKENS


@dataclass(frozen=True)
class Response:
    choices: list[ChoiceDelta]
    # For a stream, the last part of each choice, which has not been sent yet.
    last_deltas: list[ChoiceDelta]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @property
    def is_brief(self) -> bool:
        """Whether the event loop may write this response itself."""
        return are_brief(self.choices)
