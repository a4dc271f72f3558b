"""The aliases' records and their traffic. Every request reads a record, so all are also in memory."""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from msgspec import Struct, field, json

from arbor.config.basics import Quantization
from arbor.errors import StorageFull
from arbor.protocol.aliases import Gate
from arbor.store.transactions import transaction

_COUNTS = ("replies", "prompt_tokens", "completion_tokens", "feedback", "reward_sum")
_ADD_TRAFFIC = (
    "INSERT INTO alias_traffic VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
    "ON CONFLICT (alias_id, hour, version) DO UPDATE SET "
) + ", ".join(f"{name} = {name} + excluded.{name}" for name in _COUNTS)
_HOUR = 3600


class Version(Struct, frozen=True, kw_only=True):
    """One set of weights that an alias serves, has served, or is about to."""

    number: int
    # The model as the user named it.
    source: str
    created_at: float
    step: int
    context_length: int
    # A digest of all that decides the replies, by which equal weights become one version.
    identity: str
    # A digest of the tokenizer's vocabulary. Only a run with the same one can train on the version's tokens.
    vocabulary: str
    # The whole model or the adapter's base, and which part is copied into the alias's folder.
    model: str
    revision: str
    copy: Literal["model", "adapter"] | None
    chat_template: str | None
    quantization: Quantization | None
    # Until when the weights are kept. None is for as long as the alias, and 0 means that they were given up.
    kept_until: float | None

    @property
    def is_kept(self) -> bool:
        return self.kept_until is None or self.kept_until > time.time()


class Event(Struct, frozen=True):
    at: float
    action: Literal["promoted", "rolled_back", "refused"]
    version: int
    gate: Gate | None = None
    # The Idempotency-Key of the request, so that a retried rollback does not go back twice.
    retry_key: str | None = None


class AliasKey(Struct, frozen=True):
    id: str
    digest: bytes
    label: str | None
    created_at: float


class Candidate(Struct, frozen=True):
    """The run that an alias's feedback trains, and the version that it began from."""

    job_id: str
    version: int


class AliasRecord(Struct, frozen=True, kw_only=True):
    """It is stored by field name. A new field needs a default, and any other change needs a migration."""

    # The name of the alias's folder, which lies among the runs' and is laid out like theirs.
    id: str
    name: str
    owner: str | None
    created_at: float
    # Every version so far, numbered from 1.
    versions: list[Version] = field(default_factory=list)
    # The versions that rollbacks would go back through, with the served one last. Empty until one is served.
    stack: list[int] = field(default_factory=list)
    history: list[Event] = field(default_factory=list)
    keys: list[AliasKey] = field(default_factory=list)
    keep_replies_hours: float = 0
    # How many versions of `stack` are kept, or 0 for every version that was ever served.
    keep_versions: int = 0
    candidate: Candidate | None = None

    def version(self, number: int) -> Version:
        return self.versions[number - 1]

    @property
    def served(self) -> Version:
        return self.version(self.stack[-1])

    def visible_to(self, user: str | None) -> bool:
        return user in (None, self.owner)


class AliasTable:
    def __init__(self, sql: sqlite3.Connection, with_reserve: Callable[[Callable[[], None]], None]) -> None:
        """`with_reserve` makes a write even on a full disk, which must not prevent a rollback."""
        self._sql, self._with_reserve = sql, with_reserve
        rows = sql.execute("SELECT id, record FROM aliases ORDER BY rowid")
        self.by_id = {alias_id: json.decode(record, type=AliasRecord) for alias_id, record in rows}
        # By alias, hour and version, the traffic that is not stored yet.
        self._unsaved = defaultdict[tuple[str, int, int], Counter[str]](Counter)

    def named(self, name: str, user: str | None) -> AliasRecord | None:
        """The user's alias, even if its first promotion is still under way."""
        return next(
            (each for each in self.by_id.values() if each.name == name and each.visible_to(user)), None
        )

    def serving(self, name: str, user: str | None) -> AliasRecord | None:
        alias = self.named(name, user)
        return alias if alias and alias.stack else None

    def last_sampled(self, since: float) -> AliasRecord | None:
        """The busiest alias of the last hour with replies, unless that hour had ended by `since`."""
        query = (
            "SELECT alias_id FROM alias_traffic WHERE hour > ? AND replies ORDER BY hour DESC, replies DESC"
        )
        row = self._sql.execute(query, (since - _HOUR,)).fetchone()
        return self.by_id[row[0]] if row else None

    def with_key(self, digest: bytes) -> AliasRecord | None:
        return next((each for each in self.by_id.values() for key in each.keys if key.digest == digest), None)

    def save(self, alias: AliasRecord) -> AliasRecord:
        upsert = "INSERT INTO aliases VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record"
        self._write([upsert], alias.id, json.encode(alias))
        self.by_id[alias.id] = alias
        return alias

    def delete(self, alias_id: str) -> None:
        self._write(
            ["DELETE FROM aliases WHERE id = ?", "DELETE FROM alias_traffic WHERE alias_id = ?"], alias_id
        )
        del self.by_id[alias_id]

    def _write(self, statements: list[str], *values: str | bytes) -> None:
        def write() -> None:
            with transaction(self._sql, sync=True):
                for statement in statements:
                    self._sql.execute(statement, values)

        self._with_reserve(write)

    def count(self, alias_id: str, version: int, **counts: float) -> None:
        """Add to a version's traffic. It reaches the disk with the next `save_traffic`."""
        self._unsaved[alias_id, int(time.time() // _HOUR * _HOUR), version].update(counts)

    def save_traffic(self) -> None:
        """On a full disk the counts stay in memory, for a later call."""
        unsaved = ((key, counts) for key, counts in self._unsaved.items() if key[0] in self.by_id)
        with suppress(StorageFull):
            if rows := [(*key, *(counts[name] for name in _COUNTS)) for key, counts in unsaved]:
                with transaction(self._sql, sync=False):
                    self._sql.executemany(_ADD_TRAFFIC, rows)
            self._unsaved.clear()

    def traffic(
        self, alias_id: str, by: Literal["hour", "version"], since: float = 0
    ) -> list[dict[str, float]]:
        sums = ", ".join(f"sum({name})" for name in _COUNTS)
        rows = self._sql.execute(
            f"SELECT {by}, {sums} FROM alias_traffic WHERE alias_id = ? AND hour >= ? GROUP BY 1 ORDER BY 1",
            (alias_id, since),
        )
        return [dict(zip((by, *_COUNTS), row, strict=True)) for row in rows]
