"""The migration to database format 8, which renames stored fields and adds files that older runs lack.

Each change to a file leaves format 7 readable or can be repeated, so a crash only means migrating again.
"""

import hashlib
import json
import shutil
import sqlite3
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw, msgpack

from arbor.protocol.encoding import encode
from arbor.protocol.filenames import MANIFEST_FILE
from arbor.store.folders import Folders, relocated
from arbor.store.shared_memory import SHARED_MEMORY

_TABLES = """
ALTER TABLE instructions RENAME TO tinker_calls;
ALTER TABLE answers RENAME TO tinker_results;
DROP INDEX instructions_by_step;
DROP INDEX answers_by_age;
DROP INDEX answers_by_size;
CREATE INDEX tinker_calls_by_step ON tinker_calls (run_id, step);
CREATE INDEX tinker_results_by_age ON tinker_results (given_at);
CREATE INDEX tinker_results_by_size ON tinker_results (run_id, number, size) WHERE payload IS NOT NULL
"""
_FIELDS = {
    "open_items": "open_rollouts",
    "instructed": "last_call",
    "answered": "last_result",
    "instructed_at": "last_call_at",
    "ending": "final_state",
}
_CLIENT_KINDS = {"native": "http", "dspy-flat": "dspy-2.6", "dspy-nested": "arbor-ai"}
_TAGS = {
    "Learn": "ForwardBackwardCall",
    "Optimize": "OptimStepCall",
    "Keep": "SaveCall",
    "Restore": "LoadCall",
    "Scored": "ForwardBackwardResult",
    "Stepped": "OptimStepResult",
    "Kept": "SaveResult",
    "Restored": "LoadResult",
    "Failed": "CallFailure",
}
_DATUM_ARRAYS = {"tokens": int, "targets": int, "advantages": float, "logprobs": float, "ratio_mask": float}
_NOT_RESUMED = ("suffix", "resume", "chat_template", "profile_steps")
_TOKENIZER_FILES = (
    "tokenizer*",
    "*config.json",
    "*tokens*.json",
    "vocab*",
    "merges.txt",
    "*.jinja",
    "*.model",
)

Fields = dict[str, Any]


def migrate(sql: sqlite3.Connection, folders: Folders) -> None:
    for statement in _TABLES.split(";"):
        sql.execute(statement)
    for table in ("tinker_calls", "tinker_results"):
        _rewrite_tinker_rows(sql, table, folders)
    for run_id, stored in sql.execute("SELECT id, record FROM runs").fetchall():
        record = _renamed(json.loads(stored))
        sql.execute("UPDATE runs SET record = ? WHERE id = ?", (json.dumps(record).encode(), run_id))
        if record["kind"] == "grpo":
            _drop_base_name_column(folders.samples(run_id))
            _add_options_to_manifests(record, folders)
            _copy_tokenizer(record, folders)
    _free_shared_memory(folders)


def _free_shared_memory(folders: Folders) -> None:
    """Delete the weights that an older server left in shared memory, unless a run's folder links to them."""
    if not any(file.is_symlink() for version in folders.all_versions() for file in version.glob("*")):
        digest = hashlib.blake2b(bytes(folders.root.resolve()), digest_size=8).hexdigest()
        for memory in SHARED_MEMORY.glob(f"arbor-{digest}-*"):
            shutil.rmtree(memory, ignore_errors=True)


def _renamed(old: Fields) -> Fields:
    record = {_FIELDS.get(name, name): value for name, value in old.items()}
    kind, dialect = record.get("kind", "grpo"), record.pop("dialect")
    record["kind"] = "tinker" if kind == "instructed" else kind
    is_arbors = dialect == "native" and (record.get("name") or record.get("is_held"))
    record["client_kind"] = "arbor" if is_arbors else _CLIENT_KINDS.get(dialect, dialect)
    if job := record.get("job"):
        job["dpo_beta"] = job.pop("beta", None)
    return record


def _rewrite_tinker_rows(sql: sqlite3.Connection, table: str, folders: Folders) -> None:
    """Convert stored Tinker calls or results. Those in files get new ones; the old are tidied away later."""
    for row, run_id, payload in sql.execute(f"SELECT rowid, run_id, payload FROM {table}").fetchall():
        if payload and not (folders.payloads(run_id) / payload).exists():
            continue  # A lost file must cost only its own run, and not keep the whole storage from opening.
        if payload:
            links, body = msgpack.decode((folders.payloads(run_id) / payload).read_bytes(), type=list[Raw])
            file = folders.payloads(run_id) / uuid.uuid4().hex
            folders.write_synced(file, msgpack.encode((links, Raw(_retagged(body)))))
            sql.execute(f"UPDATE {table} SET payload = ? WHERE rowid = ?", (file.name, row))
        else:
            (body,) = sql.execute(f"SELECT body FROM {table} WHERE rowid = ?", (row,)).fetchone()
            sql.execute(f"UPDATE {table} SET body = ? WHERE rowid = ?", (_retagged(body), row))


def _retagged(body: bytes | Raw) -> bytes:
    """Re-encode a Tinker call or result with its class's name as its tag, and old-style lists as arrays."""
    fields = msgpack.decode(body)
    fields["type"] = _TAGS[fields["type"]]
    for datum in fields.get("data", []):
        for name, dtype in _DATUM_ARRAYS.items():
            if isinstance(datum.get(name), list):
                datum[name] = np.array(datum[name], dtype)
    if "logprobs" in fields:
        fields["logprobs"] = [
            np.array(row, float) if isinstance(row, list) else row for row in fields["logprobs"]
        ]
    return encode(fields, keep_chain=lambda _: None)


def _drop_base_name_column(samples: Path) -> None:
    """Drop the column `by_base_name`, taking the samples that it marks out of episodes that have others."""
    if not samples.exists():
        return
    with closing(sqlite3.connect(samples)) as sql:
        sql.execute("PRAGMA locking_mode = EXCLUSIVE")
        if sql.execute("SELECT 1 FROM pragma_table_info('samples') WHERE name = 'by_base_name'").fetchall():
            sql.executescript("""
                BEGIN;
                UPDATE samples SET episode = NULL
                WHERE by_base_name AND episode IN (SELECT episode FROM samples WHERE NOT by_base_name);
                ALTER TABLE samples DROP COLUMN by_base_name;
                COMMIT;
            """)


def _add_options_to_manifests(record: Fields, folders: Folders) -> None:
    options = {name: value for name, value in record["options"].items() if name not in _NOT_RESUMED}
    for file in folders.run(record["id"]).glob(f"checkpoints/*/{MANIFEST_FILE}"):
        with suppress(ValueError):  # A damaged manifest is reported when its checkpoint is used.
            manifest = json.loads(file.read_bytes())
            if not manifest.get("options"):
                new = folders.scratch()
                folders.write_synced(new, json.dumps(manifest | {"options": options}).encode())
                new.replace(file)


def _copy_tokenizer(record: Fields, folders: Folders) -> None:
    """Give a run a copy of its tokenizer, from a checkpoint or from its base model if either is on disk."""
    if (target := folders.tokenizer(record["id"])).exists():
        return
    sources = [*folders.run(record["id"]).glob("checkpoints/*"), *_base_model_folders(record, folders)]
    if source := next((folder for folder in sources if any(folder.glob("tokenizer*"))), None):
        (copy := folders.scratch()).mkdir()
        for file in {file for pattern in _TOKENIZER_FILES for file in source.glob(pattern) if file.is_file()}:
            shutil.copyfile(file, copy / file.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        copy.rename(target)


def _base_model_folders(record: Fields, folders: Folders) -> list[Path]:
    from huggingface_hub.constants import HF_HUB_CACHE

    if Path(model := record["model"]).is_absolute():
        return [Path(relocated(model, folders.root))]
    snapshot = f"models--{model.replace('/', '--')}/snapshots/{record.get('revision')}"
    return [Path(HF_HUB_CACHE, snapshot), folders.root / "hub" / snapshot]
