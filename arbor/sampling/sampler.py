"""Answering a request for completions."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakValueDictionary

from arbor.config.run import RunOptions
from arbor.errors import ArborError, Overloaded, TooLarge
from arbor.protocol.gathering import gather_or_cancel, in_thread_unless
from arbor.protocol.tracing import annotate, span
from arbor.sampling.choices import Choice, Listener, completion_room, plan_choices, usable_context
from arbor.sampling.episode_watch import EpisodeActivity, EpisodeWatch
from arbor.sampling.exploration import in_its_episode
from arbor.sampling.helpers import Helpers
from arbor.sampling.models.model import Model
from arbor.sampling.policy import Policy
from arbor.sampling.recording import Recorded, Recorder
from arbor.sampling.requests import BRIEF_TOKENS, Response, SampleRequest, ServedVersion
from arbor.sampling.workers.fair_queue import Caller

# A request for this many completions is queued separately, so that its user's small requests are not held up.
_CHOICES_FOR_OWN_LINE = 64


class AliasMoved(ArborError):
    """An alias got another version between a request's lookup and its sampling, so it must look again."""

    status = 503


@dataclass(frozen=True)
class ServedModel:
    """All that is needed to sample under a model's name."""

    model: Model
    # Returns a context manager that loads the model on workers if need be, and keeps it loaded meanwhile.
    policy: Callable[[], AbstractAsyncContextManager[Policy]]
    # A live run's sampling defaults and limits, and the recorder that stores its samples.
    options: RunOptions = field(default_factory=RunOptions)
    recorder: Recorder | None = None
    episodes: EpisodeWatch | None = None
    helpers: Helpers = field(default_factory=Helpers)
    # The options that the run was given, as opposed to Arbor's defaults.
    set_by_run: frozenset[str] = frozenset()
    # Serves one of the run's checkpoints beside its policy, for episodes that measure other weights.
    saved_policy: Callable[[Policy, str], Awaitable[Policy]] | None = None
    # Under an alias, its version, and the function that counts each response as its traffic.
    alias_version: int | None = None
    count: Callable[[Response], None] | None = None

    def helper(self, name: str) -> "ServedModel":
        """One of the episodes' helpers. Its calls are not recorded, and none of the run's options apply."""
        weights = self.helpers.named(name)

        @asynccontextmanager
        async def policy() -> AsyncIterator[Policy]:
            async with self.policy() as own:
                with own.activity.using():
                    yield own.helper(weights)

        return ServedModel(weights.model, policy, episodes=self.episodes)

    async def context_length(self) -> int:
        """The most tokens that a prompt and its reply may have. It loads the model, to ask its workers."""
        async with self.policy() as policy:
            await policy.ready()
            return usable_context(self.model, self.options, policy.pool.capacity)


class Sampler:
    def __init__(
        self, find: Callable[[SampleRequest], Awaitable[ServedModel]], max_waiting: int, follows_seeds: bool
    ) -> None:
        """`find` looks up a request's model. Each user may have `max_waiting` choices waiting."""
        self._find, self._follows_seeds = find, follows_seeds
        self._waiting, self._max_waiting = Counter[str | None](), max_waiting
        self.totals = Counter(sampled_choices=0, prompt_tokens=0, completion_tokens=0)
        # A lock for each request id, so that a retry waits for the original request to finish.
        self._answering: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def waiting(self) -> int:
        return self._waiting.total()

    def require_room(self, choices: int, user: str | None) -> None:
        if choices > self._max_waiting:  # This can never fit, so don't answer 429: clients would retry.
            raise TooLarge(f"a request may have {self._max_waiting} choices (limits.waiting_requests)")
        if self._waiting[user] + choices > self._max_waiting:
            raise Overloaded(
                f"{self._waiting[user]} choices are waiting and this request adds {choices}, "
                f"but limits.waiting_requests is {self._max_waiting}"
            )

    async def as_repeat(self, request: SampleRequest) -> SampleRequest:
        """Give an SDK's retry the id of its original request, so that it gets the same stored reply."""
        if not request.retries:
            return request
        original = next((each for each in self._answering if each.startswith(request.stem)), None)
        if not original and (recorder := (await self._find(request)).recorder):
            original = await asyncio.to_thread(recorder.original_of, request)
        return replace(request, id=original, repeatable=True) if original else request

    async def sample(self, request: SampleRequest, listen: Listener | None = None) -> Response:
        """Sample and record a request's choices. With `listen`, each delta is passed to it as it comes."""
        self.require_room(request.choices, request.user)
        self._waiting[request.user] += request.choices
        try:
            async with self._answering.setdefault(request.id, asyncio.Lock()):
                with span("sample", choices=request.choices):
                    response = await self._find_and_answer(request, listen)
        finally:
            self._waiting[request.user] -= request.choices
        self.totals["sampled_choices"] += request.choices
        self.totals["prompt_tokens"] += response.prompt_tokens
        self.totals["completion_tokens"] += response.completion_tokens
        return response

    async def _find_and_answer(self, request: SampleRequest, listen: Listener | None) -> Response:
        asked_at = time.time()
        while True:
            with suppress(AliasMoved):
                served = await self._find(request)
                async with _watching_episode(served, request) as activity:
                    return await self._answer(served, request, listen, asked_at, activity)

    async def _answer(
        self,
        served: ServedModel,
        request: SampleRequest,
        listen: Listener | None,
        asked_at: float,
        activity: EpisodeActivity | None,
    ) -> Response:
        recorder, model, options, earlier = served.recorder, served.model, served.options, None
        if recorder and request.repeatable:
            earlier = await asyncio.to_thread(recorder.earlier_answer, request)

        def prepare() -> tuple[SampleRequest, list[list[int]]]:
            prompts = list(map(model.chat.prompt, request.prompts))
            # A prompt that is too long is refused here, before a worker is started or waited for.
            completion_room(max(map(len, prompts)), model, options)
            if activity and not earlier:
                return in_its_episode(request, activity, served.set_by_run, self._follows_seeds), prompts
            return request, prompts

        request, prompts = await in_thread_unless(request.is_brief and model.renders_briefly, prepare)
        if earlier:
            return await asyncio.to_thread(_repeat, request, prompts, served, earlier)
        async with _pinned(served, request) as (policy, step, adapter):
            annotate(model=request.model, policy_version=step)
            version = ServedVersion(step, served.alias_version)
            pool = policy.pool
            pool.assignment.users.add(request.user)
            # Refuse a seed that the engine would ignore, except in an episode, where the agent would crash.
            if request.seed is not None and not request.episode:
                pool.spec.engine.require_seeds()
            is_many = request.choices >= _CHOICES_FOR_OWN_LINE
            choices = await in_thread_unless(
                model.chat.is_warm and not (is_many or request.rules.may_need_grammar),
                lambda: plan_choices(request, prompts, model, options, version, pool.capacity, listen),
            )
            caller = Caller(request.user, request.id if is_many else request.model)
            generate = partial(pool.generate, adapter=adapter, caller=caller)
            await gather_or_cancel(choice.draw(generate) for choice in choices)

        is_brief = request.is_brief and sum(len(each.generation.tokens) for each in choices) <= BRIEF_TOKENS
        response = await in_thread_unless(is_brief, lambda: _response(request, prompts, choices))
        if recorder:
            await recorder.record(request, response.choices, asked_at)
        if served.count:
            served.count(response)
        return response


def _watching_episode(
    served: ServedModel, request: SampleRequest
) -> AbstractAsyncContextManager[EpisodeActivity | None]:
    if not (served.episodes and request.episode):
        return nullcontext()
    # A helper's slowness or overflow is not the policy's doing, so it does not count as the policy's call.
    watch = served.episodes.while_open if request.helper else served.episodes.calling_policy
    return watch(request.episode)


@asynccontextmanager
async def _pinned(
    served: ServedModel, request: SampleRequest
) -> AsyncIterator[tuple[Policy, int, str | None]]:
    """The policy that answers the request, with its version and its adapter's name."""
    async with served.policy() as policy:
        async with policy.pinned(request.min_version, request.may_span_versions) as (version, adapter):
            checkpoint = request.episode.checkpoint_at(version) if request.episode else None
            if not (checkpoint and served.saved_policy):
                yield policy, version, adapter
                return
        saved = await served.saved_policy(policy, checkpoint)
        async with saved.pinned() as (version, adapter):
            yield saved, version, adapter


def _repeat(
    request: SampleRequest, prompts: list[list[int]], served: ServedModel, earlier: list[Recorded]
) -> Response:
    version = ServedVersion(earlier[0].sample.policy_version or 0, earlier[0].sample.alias_version)
    choices = plan_choices(request, prompts, served.model, served.options, version)
    for recorded, choice in zip(earlier, choices, strict=True):
        recorded.fill(choice.generation)
    return _response(request, prompts, choices)


def _response(request: SampleRequest, prompts: list[list[int]], choices: list[Choice]) -> Response:
    whole, rest = zip(*(choice.finish() for choice in choices), strict=True)
    generations = [choice.generation for choice in choices]
    # With several users, cache hits are hidden: they would confirm a guess at another user's prompt.
    cached = 0 if request.user else min(generation.cached_tokens for generation in generations)
    return Response(
        list(whole),
        list(rest),
        prompt_tokens=sum(map(len, prompts)),
        cached_tokens=cached * len(prompts),
        completion_tokens=sum(len(generation.tokens) for generation in generations),
    )
