import asyncio
import sqlite3

import pytest
from msgspec.structs import replace

from arbor.algorithms.rollouts import Group
from arbor.config.server import Limits
from arbor.errors import InvalidInput
from arbor.protocol.encoding import pack
from arbor.runs.grpo.record import GrpoRecord
from arbor.runs.kinds import decode_record
from arbor.store import folders, manifests, schema
from arbor.store.schema import MIGRATIONS
from arbor.store.storage import Storage

RUN = GrpoRecord(id="run", model="model", options={}, created_at=0, client_kind="http")


def test_storage_is_refused_while_in_use_and_when_it_is_from_a_newer_arbor(tmp_path):
    first = Storage(tmp_path, Limits(), decode_record)
    with pytest.raises(InvalidInput, match="another Arbor server"):
        Storage(tmp_path, Limits(), decode_record)
    first.close()
    sqlite3.connect(tmp_path / "arbor.db").execute("PRAGMA user_version = 999").connection.close()
    with pytest.raises(InvalidInput, match="format 999, from a newer Arbor"):
        Storage(tmp_path, Limits(), decode_record)


@pytest.mark.parametrize("name", ["staging", "mailbox"])
def test_a_folder_is_refused_as_a_new_storage_if_its_files_would_be_deleted(tmp_path, name):
    (file := tmp_path / name / "thesis.tex").parent.mkdir()
    file.touch()
    with pytest.raises(InvalidInput, match=f"would empty .*{name}"):
        Storage(tmp_path, Limits(), decode_record)
    assert set(tmp_path.rglob("*")) == {file, file.parent}


@pytest.mark.parametrize("limit", [{"stored_groups": 2}, {"group_bytes": 2 * len(pack(Group([])))}])
def test_old_groups_go_unless_a_replay_needs_them_and_their_retry_keys_stay(tmp_path, limit):
    storage = Storage(tmp_path, Limits(**limit), decode_record)
    database, run = storage.database, RUN
    for number in range(1, 7):
        payload = database.payloads.write("run", Group([]))
        with database.saving(run := replace(run, accepted=number)):
            database.groups.add("run", number, number, [f"key {number}"], Group([]), payload)
    for saved_step, kept in [(None, [1, 2, 3, 4, 5, 6]), (2, [3, 4, 5, 6]), (6, [5, 6])]:
        database.save_run(replace(run, saved_step=saved_step))
        assert [step for step in range(1, 7) if asyncio.run(database.groups.of_step("run", step))] == kept
    assert database.groups.number_for("run", "key 1") == 1
    storage.close()
    assert len(list(storage.folders.payloads("run").iterdir())) == 2


def test_a_payload_that_a_crash_left_without_its_row_is_deleted(tmp_path):
    storage = Storage(tmp_path, Limits(), decode_record)
    database = storage.database
    kept, _ = (database.payloads.write("run", Group([])) for _ in range(2))
    with database.saving(replace(RUN, accepted=1)):
        database.groups.add("run", 1, 1, [], Group([]), kept)
    storage.close()
    Storage(tmp_path, Limits(), decode_record).close()
    assert [file.name for file in storage.folders.payloads("run").iterdir()] == [kept.name]


def test_a_migration_is_applied_once_and_whole_or_not_at_all(tmp_path, monkeypatch):
    def open_with(*later):
        monkeypatch.setattr(schema, "MIGRATIONS", [*MIGRATIONS, *later])
        connection = sqlite3.connect(tmp_path / "db")
        schema.migrate(connection, folders.Folders(tmp_path))
        return connection

    open_with().execute("INSERT INTO runs (id, record) VALUES ('run', '')").connection.commit()
    with pytest.raises(sqlite3.OperationalError):
        open_with("DELETE FROM runs; ALTER TABLE nothing ADD label;")
    open_with(added := "ALTER TABLE runs ADD label DEFAULT 'old';")
    assert open_with(added).execute("SELECT id, label FROM runs").fetchall() == [("run", "old")]


def test_a_newer_manifest_is_refused(tmp_path):
    (tmp_path / "arbor.json").write_text('{"format": 2, "something": "else"}')
    with pytest.raises(InvalidInput, match="format 2, from a newer Arbor"):
        manifests.read_manifest(tmp_path)


@pytest.mark.parametrize("renames", [1, 2])
def test_a_crash_while_a_checkpoint_is_replaced_leaves_the_old_one_or_the_new(tmp_path, renames):
    best = folders.Folders(tmp_path).checkpoint("run", "best.v1")
    (best.with_name(".best.v1.replaced") / "old").mkdir(parents=True)
    if renames == 2:
        (best / "new").mkdir(parents=True)
    folders.Folders(tmp_path).tidy()
    assert list(best.parent.glob("*/*")) == [best / ("old" if renames == 1 else "new")]


def test_a_database_kept_elsewhere_is_linked_and_never_replaced_by_an_empty_one(tmp_path):
    root, elsewhere = tmp_path / "shared", tmp_path / "own" / "arbor.db"
    storage = Storage(root, Limits(), decode_record)
    storage.database.save_run(RUN)
    storage.close()
    (root / "runs" / "run").mkdir(parents=True)

    def refusal(root, database):
        with pytest.raises(InvalidInput) as error:
            Storage(root, Limits(), decode_record, database)
        return str(error.value)

    assert "but database_path is" in refusal(root, elsewhere)
    assert "outside the storage" in refusal(root, root / "other.db")
    elsewhere.parent.mkdir()
    (root / "arbor.db").rename(elsewhere)
    assert "the storage has runs" in refusal(root, elsewhere.with_name("typo.db"))
    assert "the runs of another storage" in refusal(tmp_path / "new", elsewhere)
    (tmp_path / "copy" / "runs" / "run").mkdir(parents=True)
    for path in (elsewhere, elsewhere, None):
        storage = Storage(root, Limits(), decode_record, path)
        assert storage.database.run("run")
        assert [file.name for file in root.glob("arbor.db*")] == ["arbor.db"]
        assert "another Arbor server" in refusal(tmp_path / "copy", elsewhere)
        storage.close()
    elsewhere.unlink()
    with pytest.raises(InvalidInput, match="which is not on this machine"):
        Storage(root, Limits(), decode_record, elsewhere)
