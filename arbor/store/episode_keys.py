"""The API keys of a run's open episodes. They are stored, as digests, so that agents outlast a restart."""

import hashlib
import secrets
import sqlite3

EPISODE_KEY_PREFIX = "arbor-episode-"

SCHEMA = """
CREATE TABLE IF NOT EXISTS episode_keys (
    episode TEXT NOT NULL,
    digest BLOB NOT NULL,
    holder TEXT, -- The client that asked for the key, if that client holds the run.
    PRIMARY KEY (episode, digest)
) WITHOUT ROWID;
"""


class EpisodeKeys:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def issue(self, episode: str, holder: str | None) -> str:
        key = EPISODE_KEY_PREFIX + secrets.token_hex(16)
        self._sql.execute("INSERT INTO episode_keys VALUES (?, ?, ?)", (episode, key_digest(key), holder))
        return key

    def holders(self, episode: str, digest: bytes) -> list[str | None]:
        query = "SELECT holder FROM episode_keys WHERE episode = ? AND digest = ?"
        return [holder for (holder,) in self._sql.execute(query, (episode, digest))]

    def revoke(self, episode: str) -> None:
        self._sql.execute("DELETE FROM episode_keys WHERE episode = ?", (episode,))


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
