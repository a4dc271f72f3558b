"""How a posted item finds its tokens."""

import asyncio
from dataclasses import dataclass

from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.errors import NotFound
from arbor.sampling.chat import Message, content_key
from arbor.sampling.models import Model
from arbor.sampling.sampler import completion_room
from arbor.sampling.worker import scoring_temperature
from arbor.store.database import Database
from arbor.store.records import Rollout, Sample


@dataclass(frozen=True)
class ByIds:
    sample_ids: list[str]


@dataclass(frozen=True)
class ByEpisode:
    episode: str


@dataclass(frozen=True)
class ByText:
    messages: list[Message]
    text: str


@dataclass(frozen=True)
class PostedItem:
    source: ByIds | ByEpisode | ByText
    reward: float


class TokenFinder:
    def __init__(self, run_id: str, model: Model, options: RunOptions, database: Database) -> None:
        self._run_id, self._model, self._options, self._database = run_id, model, options, database

    async def rollout(self, item: PostedItem) -> Rollout:
        match item.source:
            case ByIds(sample_ids):
                samples = [self._by_id(sample_id) for sample_id in sample_ids]
            case ByEpisode(episode):
                samples = self._database.episode(self._run_id, episode)
                if not samples:
                    raise NotFound(f"run {self._run_id} has no episode {episode!r}: {_WHY_MISSING}")
            case ByText(messages, text):
                recorded = self._database.newest_sample_with(self._run_id, content_key(messages, text))
                samples = [recorded or await asyncio.to_thread(self._tokenize, messages, text)]
        return Rollout([self._within_limits(sample) for sample in samples], item.reward)

    def _by_id(self, sample_id: str) -> Sample:
        sample = self._database.sample(self._run_id, sample_id if ":" in sample_id else f"{sample_id}:0")
        if not sample:
            raise NotFound(f"run {self._run_id} has no sample {sample_id!r}: {_WHY_MISSING}")
        return sample

    def _tokenize(self, messages: list[Message], text: str) -> Sample:
        chat, temperature = self._model.chat, scoring_temperature(self._options.temperature)
        return Sample(chat.prompt(messages), chat.completion(text), temperature, "stop")

    def _within_limits(self, sample: Sample) -> Sample:
        """Posted text, and samples of the base model's name, have not met the run's limits yet."""
        room = completion_room(sample.prompt, self._model, self._options)
        if len(sample.completion) <= room:
            return sample
        logprobs = sample.logprobs and sample.logprobs[:room]
        return replace(sample, completion=sample.completion[:room], logprobs=logprobs, finish_reason="length")


_WHY_MISSING = "it was not sampled from this run's model, or has expired"
