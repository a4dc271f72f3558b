"""Answering a request for completions, and recording what a live run sampled."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from arbor.algorithms.rollouts import Sample
from arbor.config.run import RunOptions
from arbor.errors import ContextOverflow, Overloaded
from arbor.processes.waiting import together
from arbor.sampling.models.chat import Chat, Conversation, Prompt, prompt_key, reply_key
from arbor.sampling.models.model import Model
from arbor.sampling.models.replies import Reply, ReplyFormat, ReplyStream
from arbor.sampling.policy import Policy
from arbor.sampling.workers.generation import Decoding, Generation
from arbor.store.sample_table import SampleEntry

log = logging.getLogger(__name__)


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
    # How many tool calls a reply may have; None for any number.
    max_tool_calls: int | None = 0
    min_version: int = 0
    episode: str | None = None
    user: str | None = None
    # Whether a base model's name must mean the base model, even while a new run stands in for it.
    frozen: bool = False


@dataclass(frozen=True)
class ServedModel:
    """What answers to a model's name."""

    model: Model
    # Starts or wakes the policy, and holds it for the block.
    policy: Callable[[], AbstractAsyncContextManager[Policy]]
    # A live run's defaults and limits, and how it records samples under an episode's name.
    options: RunOptions = field(default_factory=RunOptions)
    record_samples: Callable[[str | None, list[SampleEntry]], None] | None = None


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


def completion_room(prompt: list[int], model: Model, options: RunOptions, capacity: int | None = None) -> int:
    """How many tokens may follow this prompt."""
    context = min(filter(None, (model.context_length, options.max_context_length, capacity)))
    if len(prompt) >= context:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, but the prompt has {len(prompt)}, "
            "which leaves none to sample"
        )
    if options.max_prompt_length and len(prompt) > options.max_prompt_length:
        raise ContextOverflow(
            f"This run's maximum context length for a prompt (max_prompt_length) is "
            f"{options.max_prompt_length} tokens, but the prompt has {len(prompt)}"
        )
    return min(context - len(prompt), options.max_completion_length or context)


class _Choice:
    def __init__(
        self,
        index: int,
        version: int,
        format: ReplyFormat,
        decoding: Decoding,
        listen: Callable[[ChoiceDelta], None] | None,
    ) -> None:
        self._index, self._version, self._format, self._listen = index, version, format, listen
        self.generation = Generation(format.prompt, decoding, self._stream_on if listen else None)
        self._stream = ReplyStream(format) if listen else None
        self._streamed = 0

    def _delta(self, reply: Reply, start: int) -> ChoiceDelta:
        span = slice(start, len(self.generation.tokens))
        return ChoiceDelta(self._index, reply, self.generation, span, self._format.chat, self._version)

    def _stream_on(self, generation: Generation) -> None:
        assert self._listen and self._stream  # noqa: PT018
        self._listen(self._delta(self._stream.feed(generation.tokens[self._streamed :]), self._streamed))
        self._streamed = len(generation.tokens)

    def finish(self) -> tuple[ChoiceDelta, ChoiceDelta]:
        """The whole choice, and what a stream has not had of it."""
        reply = self._format.read(self.generation.tokens)
        rest = reply.after(self._stream.shown) if self._stream else reply
        return self._delta(reply, 0), self._delta(rest, self._streamed)


class Sampler:
    def __init__(
        self, find: Callable[[str, str | None, bool], Awaitable[ServedModel]], max_waiting: int
    ) -> None:
        """`find` takes a request's `model`, `user` and `frozen`."""
        self._find = find
        self.waiting, self._max_waiting = 0, max_waiting
        self.totals = Counter(sampled_choices=0, prompt_tokens=0, completion_tokens=0)
        self._warnings: set[str] = set()

    def require_room(self, choices: int) -> None:
        if self.waiting + choices > self._max_waiting:
            raise Overloaded(
                f"{self.waiting} choices are waiting and this request adds {choices}, "
                f"but limits.waiting_requests is {self._max_waiting}"
            )

    async def sample(
        self, request: SampleRequest, listen: Callable[[ChoiceDelta], None] | None = None
    ) -> Response:
        """With `listen`, deltas are given to it as they come. The samples are on record when this returns."""
        self.require_room(count := request.n * len(request.prompts))
        self.waiting += count
        try:
            served = await self._find(request.model, request.user, request.frozen)
            response = await self._sample(served, request, listen)
        finally:
            self.waiting -= count
        self.totals.update(
            sampled_choices=count,
            prompt_tokens=response.prompt_tokens,
            completion_tokens=response.completion_tokens,
        )
        return response

    async def _sample(
        self, served: ServedModel, request: SampleRequest, listen: Callable[[ChoiceDelta], None] | None
    ) -> Response:
        model, options = served.model, served.options
        prompts = await asyncio.to_thread(lambda: [model.chat.prompt(prompt) for prompt in request.prompts])
        # Refuse before a worker is started or waited for.
        completion_room(max(prompts, key=len), model, options)

        async with served.policy() as policy, policy.pinned(request.min_version) as (version, adapter):
            if request.seed is not None and (warning := policy.pool.engine.why_seeds_are_ignored):
                self._warn_once(warning)
            # One request per choice: each gets its own seed, and a router can spread them.
            choices: list[_Choice] = []
            seeds = random.Random(str(request.seed))
            for prompt, tokens in zip(request.prompts, prompts, strict=True):
                room = completion_room(tokens, model, options, policy.pool.capacity)
                decoding = _decoding(request, options, room, model.chat)
                format = _format(request, prompt, tokens, decoding, model.chat)
                for _ in range(request.n):
                    seed = None if request.seed is None else seeds.getrandbits(31)
                    choices.append(
                        _Choice(len(choices), version, format, replace(decoding, sampling_seed=seed), listen)
                    )
                    decoding = replace(
                        decoding, scored_prompt_tokens=0
                    )  # Only the first choice scores the prompt.
            await together(policy.pool.generate(choice.generation, adapter) for choice in choices)

        whole, rest = zip(*(choice.finish() for choice in choices), strict=True)
        if served.record_samples:
            served.record_samples(request.episode, _entries(request, list(whole)))
        generations = [choice.generation for choice in choices]
        # Users share a base model's cache, so its hits would confirm a guess at another's prompt.
        cached = 0 if request.user else min(generation.cached_tokens for generation in generations)
        return Response(
            list(whole),
            list(rest),
            prompt_tokens=sum(map(len, prompts)),
            cached_tokens=cached * len(prompts),
            completion_tokens=sum(len(generation.tokens) for generation in generations),
        )

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s", warning)


def _entries(request: SampleRequest, choices: list[ChoiceDelta]) -> list[SampleEntry]:
    keys, entries = [prompt_key(prompt) for prompt in request.prompts], []
    for choice in choices:
        generation = choice.generation
        sample = Sample(
            prompt=generation.prompt,
            completion=generation.tokens,
            temperature=generation.decoding.scoring_temperature,
            finish_reason=generation.finish_reason or "stop",
            logprobs=generation.logprobs,
            policy_version=choice.policy_version,
            greedy=generation.decoding.greedy,
        )
        key = keys[choice.index // request.n] + reply_key(choice.reply.content, choice.reply.tool_calls)
        entries.append((f"{request.id}:{choice.index}", key, sample))
    return entries


def _decoding(request: SampleRequest, options: RunOptions, room: int, chat: Chat) -> Decoding:
    defaults = Decoding(
        max_new_tokens=min(room, request.max_tokens or room),
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k or -1,
        repetition_penalty=options.repetition_penalty,
        stop_token_ids=(chat.end_of_turn,),
    )
    return replace(defaults, **request.decoding)


def _format(
    request: SampleRequest, prompt: Prompt, tokens: list[int], decoding: Decoding, chat: Chat
) -> ReplyFormat:
    if not isinstance(prompt, Conversation) or decoding.json_schema:
        return ReplyFormat(chat, tokens, decoding.stop, structured=False, tools=[])
    return ReplyFormat(
        chat,
        tokens,
        decoding.stop,
        True,
        [] if request.max_tool_calls == 0 else prompt.tools,
        request.max_tool_calls,
    )
