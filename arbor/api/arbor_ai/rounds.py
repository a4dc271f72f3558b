"""The batch ids that arbor-ai's client polls for, and retry keys that make its repeated groups duplicates."""

import re
import time
from collections.abc import Iterable

from arbor.protocol.dspy_repeats import RepeatFilter

_FIRST_OFFER = 255
_ROUND_KEY = re.compile(r"round:(\d+):(\w+)")


class Rounds:
    def __init__(self, stored_keys: Iterable[str] = ()) -> None:
        """After a restart, recover the round number and recent groups from `round:N:DIGEST` keys."""
        stored = [match for match in map(_ROUND_KEY.fullmatch, stored_keys) if match]
        last_round = max((int(key[1]) for key in stored), default=0)
        recent = {key[2]: key[0] for key in stored if int(key[1]) >= last_round - 1}
        self._repeats = RepeatFilter(recent)
        self._round = last_round + 1
        self._posted = self._largest_round = 0
        self._offered = max(_FIRST_OFFER, _ids_for(len(recent)))
        # The client skips batch ids that it has used. A restart forgets which, so continue from the clock.
        self._next_id = time.time_ns() // 1000 if stored else 0

    def offer(self) -> list[int]:
        return list(range(self._next_id, self._next_id + self._offered))

    def polled(self) -> None:
        """On a status poll, begin the next round of posts if the client has used all offered batch ids."""
        if self._posted >= self._offered:
            self._largest_round = max(self._largest_round, self._repeats.end_round())
            self._offered = _ids_for(self._largest_round) if self._largest_round else self._offered
            self._round += 1
            self._posted = 0

    def retry_key(self, batch_id: int, digest: str) -> str:
        """A group's deduplication key. Equal content in this round of posts or the last gets one key."""
        self._posted += 1
        self._next_id = max(self._next_id, batch_id + 1)
        return self._repeats.remember(digest, f"round:{self._round}:{digest}")


def _ids_for(groups: int) -> int:
    """Batch ids to offer: the client repeats groups, and needs 2G - 1 ids to send G. The rest is headroom."""
    return 4 * groups + 3
