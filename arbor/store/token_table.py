"""Token sequences in SQLite, as reference-counted lists of chunks, so a shared prefix is stored once."""

import sqlite3

from arbor.protocol.tokens import TokenChain

# A link is a chunk of tokens. `users` counts the links that continue it, and the samples that end with it.
SCHEMA = """
CREATE TABLE IF NOT EXISTS links (
    key BLOB PRIMARY KEY,
    parent BLOB,
    users INTEGER NOT NULL,
    chunk BLOB NOT NULL
);
"""


class TokenTable:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def hold(self, chain: TokenChain) -> None:
        for link in chain.links():
            if self._sql.execute("UPDATE links SET users = users + 1 WHERE key = ?", (link.key,)).rowcount:
                return
            parent = link.parent.key if link.parent else None
            self._sql.execute("INSERT INTO links VALUES (?, ?, 1, ?)", (link.key, parent, link.chunk))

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
