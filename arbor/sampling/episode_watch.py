"""What a run's latest episodes are doing, from which a client tells whether the model caused a failure."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from arbor.errors import ContextOverflow, EpisodeClosed
from arbor.processes.waiting import Activity

_REMEMBERED_EPISODES = 16_384


@dataclass
class EpisodeActivity:
    calls: Activity = field(default_factory=Activity)
    # Whether the episode's last call was refused for not fitting the context.
    overflowed: bool = False
    closed: bool = False
    # For each call that is under way, a timeout that is set off when the episode is closed.
    _timeouts: set[asyncio.Timeout] = field(default_factory=set)
    _prompts: dict[bytes, Iterator[int]] = field(default_factory=dict)

    def count(self, prompt_key: bytes) -> int:
        """Note a call with this prompt, and return how many came before it. Any thread may call this."""
        return next(self._prompts.setdefault(prompt_key, itertools.count()))


class EpisodeWatch:
    """The activity of recent episodes, in memory. Only the event loop may use it."""

    def __init__(self) -> None:
        # The episodes by name, least recently used first.
        self._episodes: OrderedDict[str, EpisodeActivity] = OrderedDict()

    @asynccontextmanager
    async def while_open(self, name: str) -> AsyncIterator[EpisodeActivity]:
        """Refuse a call of a closed episode, and stop one whose episode is closed meanwhile."""
        closed = EpisodeClosed(f"the episode {name!r} was closed, and takes no more calls")
        if (episode := self._find(name)).closed:
            raise closed
        episode._timeouts.add(timeout := asyncio.timeout(None))
        try:
            async with timeout:
                yield episode
        except TimeoutError:
            if timeout.expired():
                raise closed from None
            raise
        finally:
            episode._timeouts.discard(timeout)

    @asynccontextmanager
    async def calling_policy(self, name: str) -> AsyncIterator[EpisodeActivity]:
        async with self.while_open(name) as episode:
            episode.overflowed = False
            try:
                with episode.calls.using():
                    yield episode
            except ContextOverflow:
                episode.overflowed = True
                raise

    def close(self, name: str) -> EpisodeActivity:
        """Stop an episode's model calls, and refuse later ones, or an agent might loop for ever."""
        (episode := self._find(name)).closed = True
        while episode._timeouts:
            episode._timeouts.pop().reschedule(0)
        episode._prompts.clear()
        return episode

    def _find(self, name: str) -> EpisodeActivity:
        self._episodes[name] = episode = self._episodes.pop(name, None) or EpisodeActivity()
        if len(self._episodes) > _REMEMBERED_EPISODES:
            self._episodes.popitem(last=False)
        return episode
