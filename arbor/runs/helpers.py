"""Keeping a run's helpers as they were when it got them, in the way that its teacher is kept."""

import asyncio
import uuid
from dataclasses import dataclass

from arbor.config.run import RunOptions
from arbor.errors import ArborError, HelperGone
from arbor.runs.teachers import copy_model_files
from arbor.sampling.helpers import Helpers, find_helpers
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import Model, Weights
from arbor.store.folders import Folders, discard
from arbor.store.records import KeptHelper, RunRecord


@dataclass(frozen=True)
class HelperKeeper:
    catalog: Catalog
    folders: Folders

    async def find(self, model: Model, options: RunOptions, user: str | None) -> Helpers:
        """The helpers that the options name now."""
        return Helpers.of(
            await find_helpers(options.helpers, user, self.catalog), model, bool(options.adapter)
        )

    async def keep(
        self, run_id: str, model: Model, options: RunOptions, user: str | None
    ) -> list[KeptHelper]:
        """Copy each helper that is an adapter or lies in the storage, and pin the others' revisions."""
        kept = []
        for name, weights in (await find_helpers(options.helpers, user, self.catalog) or {}).items():
            own = weights.model.folder
            may_go = own != model.folder and self.folders.run_holding(own.path) is not None
            copy = None
            if source := weights.adapter or (own if may_go else None):
                destination = self.folders.helpers(run_id) / (copy := uuid.uuid4().hex)
                async with self.folders.writing(destination, sync=True) as staging:
                    with source.reading():
                        await asyncio.to_thread(copy_model_files, source.path, staging, self.folders)
                    source.require_current()
            kept.append(KeptHelper(name, weights.model.revision, copy, weights.model.name))
        return kept

    async def discard(self, run_id: str, kept: list[KeptHelper]) -> None:
        await discard(*(self.folders.helpers(run_id) / each.copy for each in kept if each.copy))

    async def of(self, run: RunRecord, model: Model) -> Helpers:
        """The run's helpers, as they were kept. Raises if one is gone or has changed."""
        options = RunOptions.parse(run.options)
        named = {each.name: await self._find_kept(run, each) for each in run.helpers}
        return Helpers.of(None if options.helpers is None else named, model, bool(options.adapter))

    async def _find_kept(self, run: RunRecord, kept: KeptHelper) -> Weights:
        name = str(self.folders.helpers(run.id) / kept.copy) if kept.copy else kept.model or kept.name
        try:
            return await self.catalog.stored(name, run.owner, kept.revision)
        except ArborError as error:
            raise HelperGone(f"the helper {kept.name} was deleted or changed: {error}") from None
