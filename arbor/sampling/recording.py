"""Storing a live run's samples, to train on once a client rewards them, and to answer retried requests."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from arbor.algorithms.rollouts import Exchange, SampledTurn
from arbor.chat.conversation import prompt_key, reply_key
from arbor.chat.dialogue import exchanges_of
from arbor.errors import RunEnded
from arbor.processes.waiting import uninterrupted
from arbor.protocol.batching import Batcher
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import floats
from arbor.sampling.requests import ChoiceDelta, SampleRequest
from arbor.sampling.workers.generation import Generation
from arbor.store.sample_table import Addition, NewSample, SampleTable, TopLogprobs

# A request, its choices, and the time at which it was made.
_Answer = tuple[SampleRequest, list[ChoiceDelta], float]
# By their place in a batch, the errors of the answers that could not be stored. The others still are.
_Errors = dict[int, Exception]


@dataclass(frozen=True)
class Recorded:
    sample: SampledTurn
    top_logprobs: TopLogprobs | None

    def fill(self, generation: Generation) -> None:
        sample = self.sample
        assert sample.logprobs is not None
        generation.tokens, generation.logprobs = sample.turn.completion.tolist(), sample.logprobs.tolist()
        generation.top_logprobs = self.top_logprobs or [[] for _ in generation.tokens]
        generation.finish_reason = sample.finish_reason


class Recorder:
    """Stores a run's samples, or nothing if the run has ended meanwhile. Its plain methods block."""

    def __init__(self, table: SampleTable) -> None:
        self.table = table
        # Requests that end together share a transaction, and so a sync of the disk.
        self._answers = Batcher[_Answer, _Errors](lambda batch: asyncio.to_thread(self._store, batch))

    async def record(self, request: SampleRequest, choices: list[ChoiceDelta], asked_at: float) -> None:
        batch, place = self._answers.add((request, choices, asked_at))
        if error := (await uninterrupted(batch)).get(place):
            raise error

    def _store(self, answers: list[_Answer]) -> _Errors:
        additions, errors = [], _Errors()
        for place, answer in enumerate(answers):
            try:
                additions.append(_addition(*answer))
            except Exception as error:
                errors[place] = error
        with suppress(RunEnded):
            if additions:
                self.table.add(additions)
        return errors

    def exchange(self, response_id: str) -> Exchange | None:
        """The messages and the reply of a response's first choice."""
        with suppress(RunEnded):
            stored = self.table.by_id(f"{response_id}:0")
            return stored.sample.exchange if stored else None
        return None

    def original_of(self, retry: SampleRequest) -> str | None:
        """The id of the request that `retry` repeats: the newest one with the same content in its episode."""
        with suppress(RunEnded):
            sample_id = retry.episode and self.table.newest_id_in(retry.episode, retry.stem)
            return sample_id.partition(":")[0] if sample_id else None
        return None

    def earlier_answer(self, request: SampleRequest) -> list[Recorded] | None:
        """The stored samples of an earlier request with this id. None if missing or its episode ended."""
        with suppress(RunEnded):
            found = []
            for choice in range(request.choices):
                stored = self.table.by_id(request.sample_id(choice))
                if not stored or (request.episode and not self.table.is_in_open(request.episode, stored)):
                    return None
                found.append(Recorded(stored.sample, self.table.top_logprobs(stored.number)))
            return found
        return None


def _addition(request: SampleRequest, choices: list[ChoiceDelta], asked_at: float) -> Addition:
    samples = []
    for number, prompt in enumerate(request.prompts):
        own, key = choices[number * request.n :][: request.n], prompt_key(prompt)
        sent = own[0].chat.vocabulary.text(prompt) if isinstance(prompt, list) else prompt
        exchanges = exchanges_of(sent, (choice.message for choice in own))
        samples += [_new_sample(request, key, *each) for each in zip(own, exchanges, strict=True)]
    return Addition(samples, request.episode, asked_at)


def _new_sample(request: SampleRequest, key: bytes, choice: ChoiceDelta, exchange: Exchange) -> NewSample:
    generation, decoding = choice.generation, choice.generation.decoding
    sample = SampledTurn(
        Turn.of(generation.prompt, generation.tokens, decoding.scoring_temperature, decoding.grammar),
        generation.finish_reason or "stop",
        floats(generation.logprobs),
        choice.version.policy,
        decoding.greedy,
        exchange,
        choice.version.alias,
    )
    may_be_repeated = request.repeatable or request.retries is not None
    return NewSample(
        request.sample_id(choice.index),
        key + reply_key(choice.reply.content, choice.reply.tool_calls),
        sample,
        generation.top_logprobs if may_be_repeated and decoding.top_logprobs else None,
    )
