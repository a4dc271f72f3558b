"""Sampling under an alias's name, counting its traffic, and keeping its replies if its user has asked."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress

from arbor.errors import ArborError, ModelNotFound, RunEnded
from arbor.runs.context import RunContext
from arbor.runs.registry import ABANDONED_SECONDS, Registry
from arbor.sampling.models.model import Weights
from arbor.sampling.policy import Policy
from arbor.sampling.recording import Recorder
from arbor.sampling.requests import Response
from arbor.sampling.sampler import AliasMoved, ServedModel
from arbor.store.alias_table import AliasRecord
from arbor.store.kept_replies import KeptReplies

# How long a starting server waits to read an alias's model, which may have to be downloaded again.
_LOOKUP_SECONDS = 30


async def load_alias_in_use(context: RunContext, idle_seconds: float) -> None:
    """At a server's start, give an alias that was in use its workers, before any waiting run takes them."""
    if alias := context.database.aliases.last_sampled(since=time.time() - idle_seconds):
        with suppress(ArborError, TimeoutError):
            weights = await asyncio.wait_for(context.catalog.weights_of(alias, alias.served), _LOOKUP_SECONDS)
            context.policies.for_alias(alias.id, weights)


class ServedAliases:
    def __init__(self, runs: Registry, context: RunContext) -> None:
        self._runs, self._context, self._table = runs, context, context.database.aliases
        self._kept: dict[str, tuple[KeptReplies, Recorder]] = {}

    async def served_model(self, alias: AliasRecord, may_keep_replies: bool) -> ServedModel:
        version, policies = alias.served.number, self._context.policies

        def require_unmoved() -> None:
            if not (now := self._table.by_id.get(alias.id)):
                raise ModelNotFound(f"the alias {alias.name} was deleted")
            if now.served.number != version:
                raise AliasMoved(f"the alias {alias.name} has just changed; try again")

        try:
            weights = await self._context.catalog.weights_of(alias, alias.served)
        finally:
            require_unmoved()  # The files of a version that was given up meanwhile may be gone.

        @asynccontextmanager
        async def policy() -> AsyncIterator[Policy]:
            async with policies.alias_gate.passage():
                require_unmoved()
                room = (
                    nullcontext()
                    if policies.is_loaded(weights)
                    else self.making_room(alias, weights, ABANDONED_SECONDS)
                )
                async with room:
                    loaded = policies.for_alias(alias.id, weights)
                yield loaded

        def count(response: Response) -> None:
            tokens = {
                "prompt_tokens": response.prompt_tokens,
                "completion_tokens": response.completion_tokens,
            }
            self._table.count(alias.id, version, replies=len(response.choices), **tokens)

        keeps = may_keep_replies and alias.keep_replies_hours
        recorder = self._opened(alias)[1] if keeps else None
        return ServedModel(weights.model, policy, recorder=recorder, alias_version=version, count=count)

    @asynccontextmanager
    async def making_room(
        self, alias: AliasRecord, weights: Weights, idle_seconds: float
    ) -> AsyncIterator[None]:
        """A block in which to load the weights. The user's idle runs give way, and so does the candidate."""
        spec = self._context.planner.pool_to_sample(weights)
        await self._runs.park_idle(spec, alias.owner, idle_seconds)
        async with self._runs.displacing(alias.candidate.job_id if alias.candidate else None, spec):
            yield

    def replies_of(self, alias: AliasRecord) -> KeptReplies:
        return self._opened(alias)[0]

    def _opened(self, alias: AliasRecord) -> tuple[KeptReplies, Recorder]:
        if alias.id not in self._kept:
            folders = self._context.folders
            replies = KeptReplies(alias.id, folders.samples(alias.id), folders, self._context.limits)
            self._kept[alias.id] = replies, Recorder(replies)
        return self._kept[alias.id]

    async def forget_old_replies(self, alias: AliasRecord) -> None:
        if self._context.folders.samples(alias.id).exists():
            with suppress(RunEnded):
                oldest = time.time() - 3600 * alias.keep_replies_hours
                await asyncio.to_thread(self.replies_of(alias).forget_before, oldest)

    async def tidy(self) -> None:
        for alias in list(self._table.by_id.values()):
            await self.forget_old_replies(self._table.by_id.get(alias.id, alias))
        self._table.save_traffic()

    async def close(self, alias_id: str) -> None:
        if kept := self._kept.pop(alias_id, None):
            await asyncio.to_thread(kept[0].close)

    async def close_all(self) -> None:
        for alias_id in list(self._kept):
            await self.close(alias_id)
        self._table.save_traffic()
