"""The episodes of a run or of an evaluation: their keys, their activity, and what they have sampled."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from arbor.protocol.episodes import ClosedEpisode
from arbor.sampling.episode_watch import EpisodeWatch
from arbor.sampling.models.model import Model
from arbor.sampling.recording import Recorder
from arbor.sampling.sampler import ServedModel
from arbor.store.episode_keys import key_digest
from arbor.store.sample_table import SampleTable, StoredSample

MAX_TURNS_PER_ROLLOUT = 1024


@dataclass(frozen=True)
class Episodes:
    owner: str | None
    samples: SampleTable
    model: Callable[[], Awaitable[Model]]
    # Whether the client with this id still sends heartbeats. The keys that it asked for work only then.
    is_alive: Callable[[str], bool]
    _watch: EpisodeWatch = field(default_factory=EpisodeWatch)

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.samples)

    def serving(self, served: ServedModel) -> ServedModel:
        """The model, with its calls recorded and watched as these episodes'."""
        return replace(served, recorder=self._recorder, episodes=self._watch)

    def turns(self, name: str, only_last: bool = False) -> list[StoredSample]:
        """The episode's samples so far. It blocks."""
        return self.samples.by_episode(name, 1 if only_last else MAX_TURNS_PER_ROLLOUT, only_last)

    async def open(self, names: list[str], holder: str | None) -> list[str]:
        """For each episode, an API key that can only sample in it, and only until it is closed or posted."""
        return await asyncio.to_thread(self.samples.issue_keys, names, holder)

    async def has_key(self, name: str, key: str) -> bool:
        digest = key_digest(key)
        if not (holders := self.samples.holders_of_used_key(name, digest)):
            holders = await asyncio.to_thread(self.samples.holders_of_key, name, digest)
        return any(holder is None or self.is_alive(holder) for holder in holders)

    async def close(self, names: list[str]) -> list[ClosedEpisode]:
        """Stop the episodes' calls, refuse later ones, and say how the last call of each went."""
        activities = list(map(self._watch.close, names))
        idle_seconds = [each.calls.idle_seconds for each in activities]
        sample_ids = await asyncio.to_thread(self.samples.close_episodes, names)
        return [
            ClosedEpisode(sample_ids=ids, overflowed=activity.overflowed, idle_seconds=idle)
            for ids, activity, idle in zip(sample_ids, activities, idle_seconds, strict=True)
        ]

    async def end(self, names: list[str]) -> None:
        """End episodes, so that the next sample under each name begins a new episode."""
        await asyncio.to_thread(lambda: self.samples.end_episodes(names, self.samples.newest()))
