"""What a run's latest episodes are doing, from which a client tells whether the model caused a failure."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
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
    _prompts: dict[bytes, Iterator[int]] = field(default_factory=dict)

    def count(self, prompt_key: bytes) -> int:
        """Note a call with this prompt, and return how many came before it. Any thread may call this."""
        return next(self._prompts.setdefault(prompt_key, itertools.count()))


class EpisodeWatch:
    """The activity of recent episodes, in memory. Only the event loop may use it."""

    def __init__(self) -> None:
        # The episodes by name, least recently used first.
        self._episodes: OrderedDict[str, EpisodeActivity] = OrderedDict()

    @contextmanager
    def calling(self, name: str) -> Iterator[EpisodeActivity]:
        if (episode := self._find(name)).closed:
            raise EpisodeClosed(f"the episode {name!r} was closed, and takes no more calls")
        episode.overflowed = False
        try:
            with episode.calls.using():
                yield episode
        except ContextOverflow:
            episode.overflowed = True
            raise

    def close(self, name: str) -> EpisodeActivity:
        """Refuse an episode's later model calls, which stops an agent that would otherwise loop for ever."""
        (episode := self._find(name)).closed = True
        episode._prompts.clear()
        return episode

    def _find(self, name: str) -> EpisodeActivity:
        self._episodes[name] = episode = self._episodes.pop(name, None) or EpisodeActivity()
        if len(self._episodes) > _REMEMBERED_EPISODES:
            self._episodes.popitem(last=False)
        return episode
