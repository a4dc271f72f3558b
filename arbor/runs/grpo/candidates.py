"""Feedback on an alias's replies, and the candidate run that it trains.

Feedback is stored with the alias first. A candidate's record says how far it has got, so each rating is
trained once, whenever the candidate started and whatever became of it or of the server meanwhile.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from arbor.errors import InUse, InvalidInput, NotFound, Overloaded, RunEnded, ServerStopping, StorageFull
from arbor.processes.waiting import uninterrupted
from arbor.protocol.aliases import version_name
from arbor.protocol.feedback import RATED_REPLIES_PER_STEP, RATED_REPLY_OPTIONS, Feedback
from arbor.runs.aliases.serving import ServedAliases
from arbor.runs.context import RunContext
from arbor.runs.grpo.feedback import whole_id
from arbor.runs.grpo.posted_rollouts import ByTurns, PostedRollout
from arbor.runs.grpo.run import GrpoRun, NewGrpoRun, PostedGroup
from arbor.runs.options import Layers
from arbor.runs.registry import Registry
from arbor.sampling.choices import usable_context
from arbor.store.alias_table import AliasRecord, Candidate
from arbor.store.kept_replies import KeptReplies, RatedReply
from arbor.store.sample_table import StoredSample

_READ_AT_ONCE = 64
# How long the sender of feedback waits for the candidate to take it. After that it is taken all the same.
_PATIENCE_SECONDS = 5


class Candidates:
    def __init__(self, runs: Registry, served: ServedAliases, context: RunContext) -> None:
        self._runs, self._served, self._table = runs, served, context.database.aliases
        # Each has a lock for each alias's id.
        self._rating, self._starting, self._feeding = (
            defaultdict[str, asyncio.Lock](asyncio.Lock) for _ in range(3)
        )
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, alias: AliasRecord, layers: Layers, name: str | None, retry_key: str | None) -> str:
        """Start a run from the served version, and give it all the feedback that is kept. Returns its id."""
        if not alias.keep_replies_hours:
            raise InvalidInput(
                f"the alias {alias.name} keeps no replies to learn from; set keep_replies_hours"
            )
        if layers["request"].get("baseline", "running") != "running":
            raise InvalidInput("baseline: a rated reply has no group to be compared with; leave this out")
        async with self._starting[alias.id]:
            run = self._run_of(alias := self._current(alias))
            if run and not (retry_key and run.record.retry_key == retry_key):
                raise InUse(f"run {run.id} is the candidate of {alias.name}; terminate or cancel it first")
            job_id = run.id if run else await uninterrupted(self._start(alias, layers, name, retry_key))
        await asyncio.shield(self._feed_soon(alias.id))
        return job_id

    async def _start(
        self, alias: AliasRecord, layers: Layers, name: str | None, retry_key: str | None
    ) -> str:
        defaults: dict[str, Any] = {"groups_per_step": RATED_REPLIES_PER_STEP, "suffix": name or alias.name}
        new = NewGrpoRun(
            model=version_name(alias.name, alias.served.number),
            layers={
                **layers,
                "request": {**layers["request"], "baseline": "running"},
                "client": RATED_REPLY_OPTIONS | defaults,
            },
            client_kind="arbor",
            user=alias.owner,
            retry_key=retry_key,
            name=name,
        )
        run = await self._runs.start(new)
        self._table.save(replace(self._current(alias), candidate=Candidate(run.id, alias.served.number)))
        return run.id

    def _current(self, alias: AliasRecord) -> AliasRecord:
        if alias.id not in self._table.by_id:
            raise NotFound(f"the alias {alias.name} was deleted")
        return self._table.by_id[alias.id]

    def _run_of(self, alias: AliasRecord) -> GrpoRun | None:
        run = self._runs.find(alias.candidate.job_id, None) if alias.candidate else None
        return run if isinstance(run, GrpoRun) and run.record.live else None

    async def rate(self, alias: AliasRecord, response_ids: list[str], reward: float) -> str:
        """Store feedback on the replies of one conversation. Returns "stored", "changed" or "duplicate"."""
        if not alias.keep_replies_hours:
            raise InvalidInput(f"the alias {alias.name} keeps no replies to rate; set keep_replies_hours")
        if len(set(sample_ids := list(map(whole_id, response_ids)))) < len(sample_ids):
            raise InvalidInput("response_id: it names one reply twice")
        async with self._rating[alias.id]:
            outcome = await uninterrupted(self._rate(alias, sample_ids, reward))
        await asyncio.wait([self._feed_soon(alias.id)], timeout=_PATIENCE_SECONDS)
        return outcome

    async def _rate(self, alias: AliasRecord, sample_ids: list[str], reward: float) -> str:
        replies = self._served.replies_of(self._current(alias))
        if not (earlier := await asyncio.to_thread(replies.rating_of, sample_ids)):
            samples = await asyncio.to_thread(lambda: [_kept(replies, each, alias) for each in sample_ids])
            await asyncio.to_thread(replies.rate, samples, reward)
            self._table.count(alias.id, samples[-1].sample.alias_version or 0, feedback=1, reward_sum=reward)
            return "stored"
        if earlier.reward == reward:
            return "duplicate"
        await asyncio.to_thread(replies.rate_again, earlier, reward)
        self._table.count(alias.id, earlier.turns[-1].alias_version or 0, reward_sum=reward - earlier.reward)
        return "changed"

    async def feed_all(self) -> None:
        """Give candidates the feedback that a crash, a full queue or a full disk has kept from them."""
        for alias in self._table.by_id.values():
            if self._run_of(alias) and not self._feeding[alias.id].locked():
                self._feed_soon(alias.id)

    def _feed_soon(self, alias_id: str) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(self._feed(alias_id)))
        task.add_done_callback(self._tasks.remove)
        return task

    async def _feed(self, alias_id: str) -> None:
        async with self._feeding[alias_id]:
            # After any of these errors the feedback stays, and `feed_all` tries again.
            with suppress(Overloaded, StorageFull, RunEnded, NotFound, ServerStopping):
                while (alias := self._table.by_id.get(alias_id)) and (run := self._run_of(alias)):
                    read = self._served.replies_of(alias).rated_after
                    taken = run.record.metadata.get(_progress_key(alias), 0)
                    if not (ratings := await asyncio.to_thread(read, taken, _READ_AT_ONCE)):
                        return
                    for rated in ratings:
                        await self._post(rated, self._current(alias), run)

    async def _post(self, rated: RatedReply, alias: AliasRecord, run: GrpoRun) -> None:
        assert alias.candidate
        metadata = run.record.metadata | {_progress_key(alias): rated.number}
        room = usable_context(await run.model(), run.options)
        vocabularies = {alias.version(turn.alias_version or 0).vocabulary for turn in rated.turns}
        # The replies' steps are other runs'. To this run they are all as old as its start.
        turns = [replace(turn, policy_version=0) for turn in rated.turns]
        rollout = PostedRollout(ByTurns(turns), Feedback(rated.reward, metadata={"ids": rated.sample_ids}))
        try:
            if vocabularies != {alias.version(alias.candidate.version).vocabulary}:
                raise InvalidInput("its reply is of a model with another tokenizer")
            if max(len(turn.turn.tokens) for turn in turns) > room:
                raise InvalidInput(f"its conversation has more than {room} tokens")
            # A task named after its prompt would put users' words into the database, beyond their time.
            await run.accept(PostedGroup([rollout], [], False, {}, [], metadata, task="feedback"))
        except InvalidInput as error:
            run.journal.warn(f"some feedback was left out, because {error}")
            run.journal.steer({"metadata": metadata}, {})

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()


def _progress_key(alias: AliasRecord) -> str:
    """The key, in a candidate's metadata, of the number of the alias's last rating that it has taken."""
    return f"feedback_of_{alias.id}"


def _kept(replies: KeptReplies, sample_id: str, alias: AliasRecord) -> StoredSample:
    if not (stored := replies.by_id(sample_id)):
        raise NotFound(
            f"the alias {alias.name} has no reply {sample_id!r}. It keeps its own finished replies, without "
            f"store: false, for {alias.keep_replies_hours:g} hours, and within limits.stored_samples and "
            "limits.sample_bytes"
        )
    return stored
