"""What a model's name stands for, and whether a user may have it.

The user is None on a server without keys, and then owns everything.
"""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from arbor.chat.chat import Chat
from arbor.chat.templates import require_usable_template, template_text
from arbor.errors import ArborError, Forbidden, ModelNotFound
from arbor.sampling.models.loading import ModelLoader, local_folder
from arbor.sampling.models.model import Model, Weights
from arbor.store.alias_table import AliasRecord, Version
from arbor.store.database import Database
from arbor.store.folders import Folders
from arbor.store.records import Checkpoint, RunRecord
from arbor.store.tinker_paths import SCHEMES, TinkerPath


class Catalog:
    def __init__(self, database: Database, folders: Folders, allowed: list[str] | None) -> None:
        self._database, self._folders = database, folders
        self._allowed = allowed
        self._models = ModelLoader()

    def run(self, name: str, user: str | None) -> RunRecord | None:
        record = self._database.run(name)
        return record if record and record.visible_to(user) else None

    def runs(self, user: str | None) -> Iterator[RunRecord]:
        """The user's runs, newest first."""
        return (record for record in self._database.runs() if record.visible_to(user))

    def named_run(self, name: str, user: str | None) -> RunRecord | None:
        runs = self._database.runs_named(name)
        return next((run for run in runs if run.visible_to(user) and run.holds_name(name)), None)

    def run_as_model(self, name: str, user: str | None) -> RunRecord | None:
        """The run with this id or name. A name yields to an alias, and to the run's own base model."""
        if run := self.run(name, user):
            return run
        run = self.named_run(name, user)
        return (
            run if run and name not in (run.model, run.started_from) and not self.alias(name, user) else None
        )

    def alias(self, name: str, user: str | None) -> tuple[AliasRecord, Version] | None:
        """The alias and the version that `NAME` or `NAME@NUMBER` stands for."""
        own_name, names_version, number = name.partition("@")
        if not (alias := self._database.aliases.serving(own_name, user)):
            return None
        if not names_version:
            return alias, alias.served
        kept = {str(each.number): each for each in alias.versions if each.is_kept}
        if number not in kept:
            raise ModelNotFound(f"the alias {own_name} keeps only the versions {', '.join(kept)}")
        return alias, kept[number]

    def checkpoint(self, address: TinkerPath, user: str | None) -> tuple[RunRecord, Checkpoint]:
        """Find a checkpoint that is the user's own, or that its owner has published."""
        found = self._checkpoint(address.run_id, address.name, user)
        if found and found[0].has_tinker_paths:
            return found
        # Say that temporary sampler weights expire. Baseten's Loops SDK ends their names in 32 hex digits.
        if address.kind == "snapshots" or re.search("-[0-9a-f]{32}$", address.label):
            raise ModelNotFound(
                "this sampler's weights are gone: they last while their run lives, for a day after their "
                "last use, and while among its `limits.snapshots` latest used. Save them under a name"
            )
        raise ModelNotFound(f"there is no checkpoint {str(address)!r}")

    def _checkpoint(self, run_id: str, name: str, user: str | None) -> tuple[RunRecord, Checkpoint] | None:
        if (run := self._database.run(run_id)) and (saved := run.checkpoints.get(name)):
            return (run, saved) if (run.visible_to(user) or saved.public) and not saved.expired else None
        return None

    async def find(self, name: str, user: str | None) -> Weights:
        """The weights that a name stands for: an alias, a folder, a checkpoint's address or a hub model."""
        if found := self.alias(name, user):
            return await self.weights_of(*found)
        return await self.stored(name, user)

    async def stored(self, name: str, user: str | None, revision: str | None = None) -> Weights:
        """`find` for a name in a record, which an alias made since must not take over."""
        if name.startswith(SCHEMES):
            self.checkpoint(address := TinkerPath.parse(name), user)
            name = str(self._folders.checkpoint(address.run_id, address.name))
        return await self._models.find(name, partial(self._require_access, user), revision)

    async def weights_of(self, alias: AliasRecord, version: Version) -> Weights:
        weights = None
        # A user's folder serves in place of its copy while it is unchanged, to share workers with runs on it.
        if version.copy == "model" and self._folders.run_holding(Path(version.model)) is None:
            with suppress(ArborError):
                weights = await self.stored(version.model, alias.owner, version.revision)
        if not version.copy:
            weights = await self.stored(version.model, alias.owner, version.revision)
        elif not weights or weights.adapter:
            weights = await self.stored(str(self._folders.version(alias.id, version.number)), alias.owner)
        model = await self.with_template(weights.model.quantised(version.quantization), version.chat_template)
        return replace(weights, model=model, step=version.step)

    async def result_of(self, name: str, user: str | None) -> Weights:
        """`find`, in which a run stands for its result: its checkpoint `best`, or else its last weights."""
        if not (run := self.run_as_model(name, user)):
            return await self.find(name, user)
        if "best" in run.checkpoints:
            return await self.stored(str(self._folders.checkpoint(run.id, "best")), user)
        return await self.last_weights(run)

    async def base_of(self, run: RunRecord) -> Model:
        model = (await self.stored(run.model, run.owner, run.revision)).model
        return await self._models.with_template(
            model.quantised(run.options.get("quantization")), run.chat_template
        )

    async def with_template(self, model: Model, template: str | None) -> Model:
        return await self._models.with_template(model, template)

    async def template_for(self, model: Model, option: str) -> str:
        """The Jinja text for the option `chat_template`. Refuses one that does not suit the model."""
        # A server that limits its models takes templates only by name, since a template is code.
        text = await asyncio.to_thread(template_text, option, only_by_name=self._allowed is not None)
        await asyncio.to_thread(require_usable_template, (await self.with_template(model, text)).chat)
        return text

    async def chat_of(self, run: RunRecord) -> Chat | None:
        """The run's own copy of its tokenizer, for reading its stored tokens. None if it has no copy."""
        copy = self._folders.tokenizer(run.id)
        return await self._models.chat_in(copy, run.revision, run.chat_template) if copy.is_dir() else None

    def serves(self, run: RunRecord) -> bool:
        """Whether the run's id can be sampled as a model. A user may have removed its weights."""
        return run.is_model and (run.live or self._folders.has_last_version(run))

    async def last_weights(self, run: RunRecord) -> Weights:
        run.require_weights()
        if run.weights_version is None:
            return Weights(await self.base_of(run), step=run.policy_version)
        folder = self._folders.version(run.id, run.weights_version)
        if not folder.is_dir():
            others = (
                f"; its checkpoints are {', '.join(run.listed_checkpoints)}" if run.listed_checkpoints else ""
            )
            raise ModelNotFound(f"the weights of run {run.id} were deleted from {folder}{others}")
        weights = replace(await self.stored(str(folder), run.owner), step=run.policy_version)
        model = await (
            self.base_of(run) if weights.adapter else self.with_template(weights.model, run.chat_template)
        )
        return replace(weights, model=model)

    def base_names(self, user: str | None) -> list[str]:
        """The base models of the user's runs, and those that the config allows.

        A server with no such list and no keys adds the models that have been loaded.
        """
        names = [run.model for run in self.runs(user) if run.started] + (self._allowed or [])
        if self._allowed is None and user is None:
            names += [
                name for name in self._models.known_models() if self._folders.run_holding(Path(name)) is None
            ]
        return list(dict.fromkeys(names))

    def known_context(self, name: str) -> int | None:
        """A base model's context length, if its files have been read already."""
        model = self._models.known_models().get(name)
        return model.context_length if model else None

    def _require_access(self, user: str | None, name: str) -> None:
        folder = local_folder(name)
        run_id = self._folders.run_holding(folder or Path(os.path.realpath(name.partition("\0")[0])))
        if folder and run_id is not None and (user is None or self._owns(user, run_id)):
            return
        if (
            folder
            and run_id
            and folder.parent.name == "checkpoints"
            and self._checkpoint(run_id, folder.name, user)
        ):
            return
        # Refuse another user's checkpoint with the same error as a missing one, to hide that it exists.
        if self._allowed is not None and (run_id is not None or not self._is_allowed(name, folder)):
            raise Forbidden(f"the model {name!r} is not one of this server's: {', '.join(self._allowed)}")
        if run_id is not None or (folder is None and name.startswith(("/", "~", "."))):
            raise ModelNotFound(f"there is no model in the folder {name!r}")

    def _owns(self, user: str, run_or_alias_id: str) -> bool:
        record = self._database.aliases.by_id.get(run_or_alias_id) or self._database.run(run_or_alias_id)
        return bool(record and record.visible_to(user))

    def _is_allowed(self, name: str, folder: Path | None) -> bool:
        assert self._allowed is not None
        if folder is None:
            return name in self._allowed
        return any(folder.is_relative_to(root) for root in filter(None, map(local_folder, self._allowed)))
