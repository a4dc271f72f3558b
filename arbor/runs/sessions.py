"""Sessions: fixed weights with episodes as a run has them, for an evaluation. They live in memory."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from arbor.config.run import RunOptions
from arbor.errors import NotFound
from arbor.runs.context import RunContext
from arbor.runs.episodes import Episodes
from arbor.runs.holder import SILENCE_SECONDS
from arbor.runs.registry import Registry
from arbor.sampling.helpers import Helpers, find_helpers
from arbor.sampling.models.model import Model, Weights
from arbor.sampling.policy import Policy
from arbor.sampling.sampler import ServedModel
from arbor.store.folders import discard
from arbor.store.sample_table import SampleTable

_ID_PREFIX = "evaluation-"


class Session:
    def __init__(self, owner: str | None, served: ServedModel, context: RunContext) -> None:
        self.id, self._served = _ID_PREFIX + uuid.uuid4().hex, served
        self.beaten_at = time.monotonic()
        self.folder: Path = context.folders.scratch()
        samples = SampleTable(self.id, self.folder / "samples.db", context.folders, context.limits)
        self.episodes = Episodes(owner, samples, self._model, lambda _: not self.is_silent(SILENCE_SECONDS))

    @property
    def served(self) -> ServedModel:
        return self.episodes.serving(self._served)

    async def _model(self) -> Model:
        return self._served.model

    def is_silent(self, seconds: float) -> bool:
        return time.monotonic() - self.beaten_at > seconds


class Sessions:
    def __init__(self, runs: Registry, context: RunContext) -> None:
        self._runs, self._context = runs, context
        self._open: dict[str, Session] = {}

    async def prepare(self, weights: Weights, options: RunOptions, user: str | None) -> ServedModel:
        """Look up and plan all that a session needs, without loading anything."""
        catalog, policies = self._context.catalog, self._context.policies
        model = weights.model
        if options.chat_template:
            model = await catalog.with_template(
                model, await catalog.template_for(model, options.chat_template)
            )
        named = await find_helpers(options.helpers, user, catalog)
        # Full weights that a run has trained must not be their own helper, or their scores would not compare.
        if named is None and not weights.adapter and self._context.folders.run_holding(model.folder.path):
            named = {}
        helpers = Helpers.of(named, model, is_frozen=True)
        spec = self._context.planner.beside(helpers, options).pool_to_sample(weights)
        key = (weights, *helpers.by_name.values()) if options.helpers else weights

        @asynccontextmanager
        async def policy() -> AsyncIterator[Policy]:
            await self._runs.make_room(spec, user)
            yield policies.fixed(key, weights, spec)

        return ServedModel(
            model, policy, options, set_by_run=frozenset(options.model_fields_set), helpers=helpers
        )

    async def open(self, served: ServedModel, user: str | None) -> Session:
        """Load a model, so that any failure to do so is raised here and not scored against the model."""
        async with served.policy() as policy, policy.pinned():
            await policy.load_helpers(served.helpers)
        session = Session(user, served, self._context)
        self._open[session.id] = session
        return session

    def find(self, session_id: str, user: str | None) -> Session | None:
        """None for a name that is no session's id. Raises for the id of a session that has ended."""
        session = self._open.get(session_id)
        if session and user in (None, session.episodes.owner):
            return session
        if session_id.startswith(_ID_PREFIX) and len(session_id) == len(_ID_PREFIX) + 32:
            raise NotFound("the evaluation has ended, or the server was restarted during it; evaluate again")
        return None

    async def close(self, session: Session) -> None:
        self._open.pop(session.id, None)
        await asyncio.to_thread(session.episodes.samples.close)
        await discard(session.folder)

    async def close_silent(self, seconds: float) -> None:
        for session in [each for each in self._open.values() if each.is_silent(seconds)]:
            await self.close(session)
