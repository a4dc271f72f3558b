"""Long episodes, as an agent that calls a tool in every turn makes them."""

import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import httpx

from tests import tiny
from tests.servers import ok

# With the chat template's own tokens, a turn then adds 240.
REPLY_TOKENS, TOOL_TOKENS = 40, 190


def make_long_model(folder):
    """As small as can be, since attention over 12,000 tokens is slow on a CPU."""
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return str(tiny.make_model(folder, **shape, **heads, max_position_embeddings=2**14))


def play(server, model, episode, turns):
    body = {"model": model, "messages": (messages := []), "max_tokens": REPLY_TOKENS}
    # A connection of its own, since httpx's pool fails under more threads than it has connections.
    with httpx.Client(base_url=server.url, timeout=300, headers={"X-Arbor-Episode": episode}) as http:
        for _ in range(turns):
            messages.append({"role": "user", "content": "".join(random.choices("0123456789", k=TOOL_TOKENS))})
            messages.append(ok(http.post("chat/completions", json=body))["choices"][0]["message"])
    return messages


def stored_bytes(server):
    """Of all but weights and logs. SQLite's logs are left out, since they are written over."""
    files = [*server.storage.glob("runs/*/data/**/*"), *server.storage.glob("runs/*/payloads/*")]
    databases = [*server.storage.glob("*.db"), *(file for file in files if file.suffix == ".db")]
    others = (file for file in files if file.is_file() and ".db" not in file.name)
    return sum(map(_database_bytes, databases)) + sum(file.stat().st_size for file in others)


def _database_bytes(file):
    """A copy takes in what is still in the log, and needs no lock."""
    with tempfile.TemporaryDirectory() as scratch:
        for part in file.parent.glob(f"{file.name}*"):
            shutil.copy(part, scratch)
        with closing(sqlite3.connect(Path(scratch, file.name))) as sql:
            return sql.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
