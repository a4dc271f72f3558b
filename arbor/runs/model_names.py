"""Resolving the `model` of a sampling request to a live run, or to weights that no longer change."""

from contextlib import nullcontext

from arbor.config.basics import Quantization
from arbor.runs.registry import Registry
from arbor.runs.sessions import Sessions
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import Weights
from arbor.sampling.policies import Key, Policies
from arbor.sampling.requests import SampleRequest
from arbor.sampling.sampler import ServedModel


class ModelNames:
    def __init__(self, runs: Registry, sessions: Sessions, catalog: Catalog, policies: Policies) -> None:
        self._runs, self._sessions, self._catalog, self._policies = runs, sessions, catalog, policies

    async def of_request(self, request: SampleRequest) -> ServedModel:
        return await self.resolve(request.model, request.user, request.quantization)

    async def resolve(
        self, name: str, user: str | None, quantization: Quantization | None = None
    ) -> ServedModel:
        if (run := self._runs.find(name, user)) and (served := await run.served_model()):
            return served
        if session := self._sessions.find(name, user):
            return session.served
        key, weights = await self._fixed(name, user)
        if quantization and key is weights and not weights.adapter:
            key = weights = weights.quantised(quantization)
        return ServedModel(weights.model, lambda: nullcontext(self._policies.fixed(key, weights)))

    async def unload(self, name: str | None, user: str | None) -> int:
        """Unload the named model, or with None all models, if idle and not in training. Returns how many."""
        keys = list(self._policies.idle())
        if name is not None:
            only, _ = await self._fixed(name, user)
            keys = [only] if only in self._policies.idle() else []
        elif user is not None:
            keys = [key for key in keys if isinstance(key, str) and self._catalog.run(key, user)]
        self._policies.unload(keys)
        return len(keys)

    async def _fixed(self, name: str, user: str | None) -> tuple[Key, Weights]:
        if record := self._catalog.run(name, user):
            return name, await self._catalog.last_weights(record)
        weights = await self._catalog.find(name, user)
        return weights, weights
