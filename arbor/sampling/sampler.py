"""Answering a request for completions, and recording what a live run sampled."""

import asyncio
import logging
import random
import uuid
from dataclasses import dataclass, replace

from arbor.config.run import RunOptions
from arbor.errors import ContextOverflow
from arbor.processes.waiting import together
from arbor.sampling.chat import Chat, Message, content_key
from arbor.sampling.models import Model
from arbor.sampling.policies import Policies
from arbor.sampling.worker import Decoding, Generation, scoring_temperature
from arbor.store.database import Database
from arbor.store.records import Sample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleRequest:
    model: str
    messages: list[Message]
    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    seed: int | None = None
    top_logprobs: int = 0
    min_version: int = 0
    episode: str | None = None


@dataclass(frozen=True)
class Response:
    id: str
    chat: Chat
    prompt: list[int]
    policy_version: int
    generations: list[Generation]


def completion_room(prompt: list[int], model: Model, options: RunOptions, capacity: int | None = None) -> int:
    """How many tokens may follow this prompt."""
    context = min(filter(None, (model.context_length, options.max_context_length, capacity)))
    if len(prompt) >= context:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, but the prompt has {len(prompt)}"
        )
    if options.max_prompt_length and len(prompt) > options.max_prompt_length:
        raise ContextOverflow(
            f"This run's maximum context length for a prompt (max_prompt_length) is "
            f"{options.max_prompt_length} tokens, but the prompt has {len(prompt)}"
        )
    return min(context - len(prompt), options.max_completion_length or context)


class Sampler:
    def __init__(self, policies: Policies, database: Database) -> None:
        self._policies = policies
        self._database = database
        self._warned_of_seeds = False

    async def sample(self, request: SampleRequest) -> Response:
        weights = await self._policies.weights(request.model)
        model = weights.model
        prompt = await asyncio.to_thread(model.chat.prompt, request.messages)
        run = self._policies.run_serving(request.model, weights)
        options = run.options if run and run.id == request.model else RunOptions()
        completion_room(prompt, model, options)  # Refuse before a worker is started or waited for.

        policy = run.policy if run else await self._policies.fixed(request.model)
        async with policy.pinned(request.min_version) as (version, adapter):
            room = completion_room(prompt, model, options, policy.pool.capacity)
            decoding = Decoding(
                max_new_tokens=min(room, request.max_tokens or room),
                temperature=options.temperature if request.temperature is None else request.temperature,
                top_p=request.top_p,
                top_k=request.top_k,
                stop=request.stop,
                stop_token_ids=(model.chat.end_of_turn,),
                top_logprobs=request.top_logprobs,
            )
            if request.seed is not None and not policy.pool.takes_seeds:
                self._warn_of_seeds()
            # One request per choice: each gets its own seed, and a router can spread them.
            choices = [replace(decoding, seed=seed) for seed in _seeds(request.seed, request.n)]
            generations = await together(policy.pool.generate(prompt, c, adapter) for c in choices)

        response = Response(f"chatcmpl-{uuid.uuid4().hex}", model.chat, prompt, version, generations)
        if run and run.id in self._policies.live:
            self._record(run.id, request, response, decoding)
        return response

    def _warn_of_seeds(self) -> None:
        if not self._warned_of_seeds:
            self._warned_of_seeds = True
            log.warning(
                "seed has no effect on SGLang unless inference.args has --enable-deterministic-inference"
            )

    def _record(self, run_id: str, request: SampleRequest, response: Response, decoding: Decoding) -> None:
        entries = []
        for index, generation in enumerate(response.generations):
            sample = Sample(
                prompt=response.prompt,
                completion=generation.output_ids,
                temperature=scoring_temperature(decoding.temperature, decoding.top_k),
                finish_reason="length" if generation.meta_info.finish_reason.type == "length" else "stop",
                logprobs=[logprob for logprob, _, _ in generation.meta_info.output_token_logprobs],
                policy_version=response.policy_version,
            )
            entries.append((f"{response.id}:{index}", content_key(request.messages, generation.text), sample))
        self._database.add_samples(run_id, request.episode, entries)


def _seeds(seed: int | None, count: int) -> list[int | None]:
    """Not seed + index, with which neighbouring seeds would share samples."""
    source = random.Random(str(seed))
    return [None if seed is None else source.getrandbits(31) for _ in range(count)]
