"""Resolving the `model` of a sampling request to an alias, a live run, or weights that no longer change."""

import asyncio
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace

from arbor.algorithms.rollouts import Exchange
from arbor.config.basics import Quantization
from arbor.errors import NotFound
from arbor.runs.aliases.serving import ServedAliases
from arbor.runs.context import RunContext
from arbor.runs.registry import Registry
from arbor.runs.sessions import Sessions
from arbor.sampling.models.model import Weights
from arbor.sampling.policies import Key
from arbor.sampling.recording import Recorder
from arbor.sampling.requests import SampleRequest
from arbor.sampling.sampler import ServedModel
from arbor.store.records import RunRecord
from arbor.store.sample_table import SampleTable

_RECENT_BYTES_PER_USER = 2**28


class ModelNames:
    def __init__(
        self, runs: Registry, sessions: Sessions, aliases: ServedAliases, context: RunContext
    ) -> None:
        self._runs, self._sessions, self._aliases, self._context = runs, sessions, aliases, context
        self._catalog, self._policies = context.catalog, context.policies
        # Each user's latest responses that no run records, kept in memory for requests that refer to them.
        # An alias's are kept apart, by its id, since an application's key must reach no others.
        self._recent: dict[tuple[str | None, str | None], Recorder] = {}

    async def of_request(self, request: SampleRequest) -> ServedModel:
        served = await self.resolve(request.model, request.user, request.quantization, request.may_be_kept)
        if request.helper:
            served = served.helper(request.helper)
        if request.may_be_referred_to and not served.recorder:
            return replace(served, recorder=self._recent_of(request.model, request.user))
        return served

    def _recent_of(self, name: str, user: str | None) -> Recorder:
        aliases = self._context.database.aliases
        key = user, alias.id if (alias := aliases.serving(name, user)) else None
        if key not in self._recent:
            self._recent = {
                each: kept for each, kept in self._recent.items() if each[1] in (None, *aliases.by_id)
            }
            limits = self._context.limits.model_copy(update={"sample_bytes": _RECENT_BYTES_PER_USER})
            self._recent[key] = Recorder(SampleTable("recent", None, self._context.folders, limits))
        return self._recent[key]

    async def exchanges(
        self, response_ids: Collection[str], name: str, user: str | None
    ) -> dict[str, Exchange]:
        """The stored turns of these responses, for a request to the run or model `name`."""
        if not response_ids:
            return {}
        recorders = [(await self.resolve(name, user)).recorder, self._recent_of(name, user)]

        def find(response_id: str) -> Exchange:
            for recorder in filter(None, recorders):
                if exchange := recorder.exchange(response_id):
                    return exchange
            raise NotFound(
                f"the response {response_id!r} is not kept: it has expired, was made with store: false, "
                "or is another run's or alias's. Send the conversation whole"
            )

        return await asyncio.to_thread(lambda: {each: find(each) for each in response_ids})

    async def resolve(
        self, name: str, user: str | None, quantization: Quantization | None = None, may_be_kept: bool = True
    ) -> ServedModel:
        if session := self._sessions.find(name, user):
            return session.served
        if alias := self._context.database.aliases.serving(name, user):
            return await self._aliases.served_model(alias, may_be_kept)
        run = self._runs.find(name, user)
        record = run.record if run else self._catalog.run_as_model(name, user)
        if record and (run := self._runs.find(record.id, user)) and (served := await run.served_model()):
            return served
        key, weights = await self._fixed(name, record, user)
        if quantization and key is weights and not weights.adapter:
            key = weights = weights.quantised(quantization)
        return ServedModel(weights.model, lambda: nullcontext(self._policies.fixed(key, weights)))

    async def unload(self, name: str | None, user: str | None) -> int:
        """Unload the named model, or with None all models, if idle and not in training. Returns how many."""
        keys = list(self._policies.idle())
        if name is not None:
            only, _ = await self._fixed(name, self._catalog.run_as_model(name, user), user)
            keys = [only] if only in self._policies.idle() else []
        elif user is not None:
            keys = [key for key in keys if isinstance(key, str) and self._catalog.run(key, user)]
        self._policies.unload(keys)
        return len(keys)

    async def _fixed(self, name: str, record: RunRecord | None, user: str | None) -> tuple[Key, Weights]:
        if record:
            return record.id, await self._catalog.last_weights(record)
        weights = await self._catalog.find(name, user)
        return weights, weights
