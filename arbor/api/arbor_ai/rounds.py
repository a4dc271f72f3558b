"""The batch ids that arbor-ai's client polls for, and retry keys that make its repeated groups duplicates."""

import re
import time
from collections.abc import Iterable

from arbor.protocol.dspy_repeats import RepeatFilter

_FIRST_OFFER = 255
_ROUND_KEY = re.compile(r"round:(\d+):(\w+)")


class Rounds:
    def __init__(self, stored_keys: Iterable[str] = ()) -> None:
        """A retry key names its round and its group, so a restarted server goes on from `stored_keys`."""
        stored = [match for match in map(_ROUND_KEY.fullmatch, stored_keys) if match]
        last_round = max((int(key[1]) for key in stored), default=0)
        recent = {key[2]: key[0] for key in stored if int(key[1]) >= last_round - 1}
        self._repeats = RepeatFilter(recent)
        self._round = last_round + 1
        self._posted = self._largest_round = 0
        self._offered = max(_FIRST_OFFER, _ids_for(len(recent)))
        # The client skips batch ids that it has used. They are not stored, so the clock gives unused ones.
        self._next_id = time.time_ns() // 1000 if stored else 0

    def offer(self) -> list[int]:
        return list(range(self._next_id, self._next_id + self._offered))

    def polled(self) -> None:
        """Ends the round if the client has used all its batch ids. Anyone else may poll in mid-round."""
        if self._posted >= self._offered:
            self._largest_round = max(self._largest_round, self._repeats.end_round())
            self._offered = _ids_for(self._largest_round) if self._largest_round else self._offered
            self._round += 1
            self._posted = 0

    def retry_key(self, batch_id: int, digest: str) -> str:
        """The key under which a group of this digest was first posted, in this round or the last."""
        self._posted += 1
        self._next_id = max(self._next_id, batch_id + 1)
        return self._repeats.remember(digest, f"round:{self._round}:{digest}")


def _ids_for(groups: int) -> int:
    """It takes 2G - 1 batch ids to receive all G groups of a round. The rest is room for a larger round."""
    return 4 * groups + 3
