"""What the routes do differently for the runs that arbor-ai's clients have started."""

import asyncio
import hashlib
from typing import Any

from arbor.api.arbor_ai.rounds import Rounds
from arbor.errors import InvalidInput
from arbor.runs.grpo.posted_rollouts import PostedRollout
from arbor.runs.journal import ended
from arbor.runs.registry import Registry
from arbor.store.database import Database
from arbor.store.records import RunRecord


class ArborAiClients:
    def __init__(self, runs: Registry, database: Database) -> None:
        self._runs, self._database = runs, database
        self._rounds: dict[str, Rounds] = {}

    def run_for(self, job_id: str | None, user: str | None) -> RunRecord:
        """arbor-ai 0.1 had no job ids, so a call without one means the newest run started by plain HTTP."""
        if job_id:
            return self._runs.record(job_id, user)
        for run in self._database.runs():
            is_plain_grpo = run.kind == "grpo" and run.client_kind in ("http", "dspy-2.6")
            if is_plain_grpo and run.visible_to(user) and (run.started or run.live):
                return run
        raise InvalidInput("job_id: Field required; it is in the answer to initialize")

    def run_sampled_as(self, model: str, user: str | None) -> str | None:
        """The id of the new DSPy 2.6 run, if any, that should answer requests for `arbor:BASE_MODEL`.

        DSPy uses that name until its first post, and a full-weights run may leave no GPU for the base model.
        """
        for run in reversed(self._runs.living(user) if model.startswith("arbor:") else []):
            record = run.record
            is_new = record.client_kind == "dspy-2.6" and not record.group_counts.accepted
            if is_new and model == f"arbor:{record.started_from}":
                return run.id
        return None

    def note_poll(self, record: RunRecord) -> None:
        if record.client_kind == "arbor-ai" and not record.live:
            raise ended(record)  # arbor-ai's client ignores `state`, so only an error stops its polls.
        if rounds := self._rounds_of(record):
            rounds.polled()

    async def retry_key(self, record: RunRecord, batch_id: object, group: list[PostedRollout]) -> str | None:
        """arbor-ai's client repeats groups under new batch ids, so its repeats are known by their content."""
        if not ((rounds := self._rounds_of(record)) and isinstance(batch_id, int)):
            return None
        digest = await asyncio.to_thread(lambda: hashlib.blake2b(repr(group).encode(), digest_size=16))
        return rounds.retry_key(batch_id, digest.hexdigest())

    def state_fields(self, record: RunRecord) -> dict[str, Any]:
        """The extra response fields, such as `status`, that clients written for arbor-ai's server expect."""
        fields: dict[str, Any] = {} if record.client_kind == "arbor" else {"status": "success"}
        if record.client_kind == "arbor-ai":
            rounds = self._rounds_of(record)
            fields["pending_batch_ids"] = rounds.offer() if rounds else []
        return fields

    def _rounds_of(self, record: RunRecord) -> Rounds | None:
        if record.client_kind != "arbor-ai" or not record.live:
            return None
        if record.id not in self._rounds:
            self._rounds[record.id] = Rounds(self._database.groups.latest_retry_keys(record.id))
            self._runs.live(record).released.add_done_callback(lambda _: self._rounds.pop(record.id))
        return self._rounds[record.id]


def with_checkpoint_objects(state: dict[str, Any], record: RunRecord) -> dict[str, Any]:
    """For arbor-ai's client, turn each checkpoint's path in `state` into an object, which it writes into."""
    if record.client_kind != "arbor-ai":
        return state
    entries = {
        name: {
            "checkpoint_name": name,
            "checkpoint_dir": state["checkpoints"][name],
            "global_step": saved.step,
            "requested": True,
            "metadata": saved.metadata,
            "timestamp": saved.created_at,
        }
        for name, saved in record.listed_checkpoints.items()
    }
    return state | {"checkpoints": entries}
