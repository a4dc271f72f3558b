"""Keeping what a live run has sampled, so that it can be posted, or given again to a repeated request."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from arbor.algorithms.rollouts import Sample
from arbor.errors import RunEnded
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import floats
from arbor.sampling.models.conversation import prompt_key, reply_key
from arbor.sampling.requests import ChoiceDelta, SampleRequest
from arbor.sampling.workers.generation import Generation
from arbor.store.sample_table import NewSample, SampleTable, TopLogprobs


@dataclass(frozen=True)
class Recorded:
    sample: Sample
    top_logprobs: TopLogprobs | None
    posted: bool

    def fill(self, generation: Generation) -> None:
        sample = self.sample
        assert sample.logprobs is not None
        generation.tokens, generation.logprobs = sample.turn.completion.tolist(), sample.logprobs.tolist()
        generation.top_logprobs = self.top_logprobs or [[] for _ in generation.tokens]
        generation.finish_reason = sample.finish_reason


@dataclass(frozen=True)
class Recorder:
    """Its methods block. A run that has ended meanwhile is still sampled, and keeps nothing."""

    table: SampleTable
    # Adds to the run's warnings. Only for the event loop.
    warn: Callable[[str], None]
    # Whether the request named the base model, which the run stands in for.
    by_base_name: bool = False

    def record(self, request: SampleRequest, choices: list[ChoiceDelta], asked_at: float) -> None:
        keys, samples = [prompt_key(prompt) for prompt in request.prompts], []
        for choice in choices:
            generation, decoding = choice.generation, choice.generation.decoding
            sample = Sample(
                Turn.of(generation.prompt, generation.tokens, decoding.scoring_temperature, decoding.grammar),
                generation.finish_reason or "stop",
                floats(generation.logprobs),
                choice.policy_version,
                decoding.greedy,
            )
            key = keys[choice.index // request.n] + reply_key(choice.reply.content, choice.reply.tool_calls)
            top_logprobs = generation.top_logprobs if request.repeatable and decoding.top_logprobs else None
            samples.append(NewSample(request.sample_id(choice.index), key, sample, top_logprobs))
        with suppress(RunEnded):
            self.table.add(samples, request.episode, asked_at, self.by_base_name)

    def earlier_answer(self, request: SampleRequest) -> list[Recorded] | None:
        with suppress(RunEnded):
            found = []
            for choice in range(request.choices):
                if not (stored := self.table.by_id(request.sample_id(choice))):
                    return None
                found.append(Recorded(stored.sample, self.table.top_logprobs(stored.number), stored.posted))
            return found
        return None
