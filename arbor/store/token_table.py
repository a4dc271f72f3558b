"""Token sequences in SQLite, as reference-counted lists of chunks, so a shared prefix is stored once."""

import sqlite3
from collections import Counter
from collections.abc import Iterable

from arbor.protocol.tokens import TokenChain
from arbor.store.transactions import insert_rows

# A link is a chunk of tokens. `users` counts the links that continue it, and the samples that end with it.
SCHEMA = """
CREATE TABLE IF NOT EXISTS links (
    key BLOB PRIMARY KEY,
    parent BLOB,
    users INTEGER NOT NULL,
    chunk BLOB NOT NULL
);
"""
_ADD_USERS = """
INSERT INTO links VALUES {} ON CONFLICT (key) DO UPDATE SET users = users + excluded.users
RETURNING key, users
"""


class TokenTable:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def hold(self, chains: Iterable[TokenChain]) -> None:
        """Add a reference to each token sequence, and store its chunks that are not stored yet."""
        references = Counter(chains)
        while references:
            rows = [
                (link.key, link.parent.key if link.parent else None, count, link.chunk)
                for link, count in references.items()
            ]
            users = dict(insert_rows(self._sql, _ADD_USERS, rows))
            new = (link for link, count in references.items() if users[link.key] == count)
            references = Counter(link.parent for link in new if link.parent)

    def release(self, key: bytes | None) -> None:
        """Drop one reference to a token sequence, and delete its chunks that nothing uses any more."""
        while key and (
            unused := self._sql.execute(
                "DELETE FROM links WHERE key = ? AND users = 1 RETURNING parent", (key,)
            ).fetchall()
        ):
            ((key,),) = unused
        self._sql.execute("UPDATE links SET users = users - 1 WHERE key = ?", (key,))

    def find(self, key: bytes) -> TokenChain:
        """The token sequence with this key. Only the chunks not yet in memory are read from SQLite."""
        chunks, chain = [], None
        while key and not (chain := TokenChain.in_memory(key)):
            key, chunk = self._sql.execute("SELECT parent, chunk FROM links WHERE key = ?", (key,)).fetchone()
            chunks.append(chunk)
        for chunk in reversed(chunks):
            chain = TokenChain.link(chain, chunk)
        assert chain
        return chain
