"""How a posted item finds its tokens."""

import asyncio
from dataclasses import dataclass

from arbor.config.run import RunOptions
from arbor.errors import NotFound
from arbor.sampling.chat import Message, content_key
from arbor.sampling.models import Model
from arbor.sampling.sampler import completion_room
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
        return Rollout(samples, item.reward)

    def _by_id(self, sample_id: str) -> Sample:
        sample = self._database.sample(self._run_id, sample_id if ":" in sample_id else f"{sample_id}:0")
        if not sample:
            raise NotFound(f"run {self._run_id} has no sample {sample_id!r}: {_WHY_MISSING}")
        return sample

    def _tokenize(self, messages: list[Message], text: str) -> Sample:
        prompt, completion = self._model.chat.prompt(messages), self._model.chat.completion(text)
        room = completion_room(prompt, self._model, self._options)
        finished = len(completion) <= room
        return Sample(
            prompt, completion[:room], self._options.temperature or 1.0, "stop" if finished else "length"
        )


_WHY_MISSING = "it was not sampled from this run's model, or has expired"
