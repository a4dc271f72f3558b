import sqlite3

import pytest
from msgspec.structs import replace

from arbor.errors import InvalidInput
from arbor.store.database import Database
from arbor.store.records import RunRecord, Sample
from arbor.store.storage import Storage

SAMPLE = Sample([1, 2], [3], 1.0, "stop", [-0.5], 0)


def test_samples_survive_a_restart_and_expire_by_whole_episodes(tmp_path):
    database = Database(tmp_path / "db", max_samples=3)
    database.add_samples("other", "e", [("a", b"", SAMPLE)])
    for name, episode in [("a", "e"), ("b", None), ("c", "e"), ("d", None)]:
        database.add_samples("run", episode, [(name, b"", SAMPLE)])
    database.close()

    database = Database(tmp_path / "db")
    assert [name for name in "abcd" if database.sample("run", name) == SAMPLE] == ["b", "d"]
    assert database.episode("other", "e") == [SAMPLE]
    database.save_run(replace(RunRecord("run", "model", {}, 0, "native"), state="succeeded"))
    assert database.sample("run", "d") is None


def test_storage_is_refused_while_in_use_and_when_it_is_from_a_newer_arbor(tmp_path):
    first = Storage(tmp_path)
    with pytest.raises(InvalidInput, match="another Arbor server"):
        Storage(tmp_path)
    first.close()
    sqlite3.connect(tmp_path / "arbor.db").execute("PRAGMA user_version = 999").connection.close()
    with pytest.raises(InvalidInput, match="format 999, from a newer Arbor"):
        Storage(tmp_path)
