"""Making a model one of an alias's versions, and deleting the weights of those that it has given up.

An alias has its own copy of what it serves, so the run that made the weights can go on, or be deleted.
"""

import asyncio
import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from arbor.errors import InvalidInput
from arbor.protocol.filenames import CHAT_TEMPLATE_FILE, MANIFEST_FILE
from arbor.runs.checkpoints.starting_weights import fingerprint_of
from arbor.runs.context import RunContext
from arbor.runs.teachers import copy_model_files
from arbor.sampling.models.model import Weights
from arbor.store.alias_table import AliasRecord, Version
from arbor.store.manifests import CHECKPOINT_FORMAT, Manifest

_TRIES = 3
# How long a version waits for its promotion, which may depend on a long evaluation.
_STAGED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Versions:
    """Its callers hold the alias's lock, so only the record's other fields can change while it awaits."""

    context: RunContext

    async def stage(self, alias_id: str, source: str) -> Version:
        """The alias's version with the weights that `source` stands for now. It is added if there is none."""
        table, catalog = self.context.database.aliases, self.context.catalog
        alias = table.by_id[alias_id]
        found = catalog.alias(source, alias.owner)
        version = found[1] if found and found[0].id == alias_id else await self._version_of(alias, source)
        if version.kept_until is not None:
            version = replace(version, kept_until=time.time() + _STAGED_SECONDS)
            table.save(with_version(table.by_id[alias_id], version))
        return version

    async def _version_of(self, alias: AliasRecord, source: str) -> Version:
        for _ in range(_TRIES):
            weights = await self.context.catalog.result_of(source, alias.owner)
            try:
                version = await _described(weights, source, len(alias.versions) + 1)
                for kept in alias.versions:
                    if kept.is_kept and kept.identity == version.identity:
                        return kept
                if version.copy:
                    await self._copy(weights, alias, version)
            except (InvalidInput, FileNotFoundError):
                if _is_current(weights):
                    raise
            else:
                if _is_current(weights):
                    return version
        raise InvalidInput(f"{source} kept changing while it was read; name a checkpoint")

    async def _copy(self, weights: Weights, alias: AliasRecord, version: Version) -> None:
        folders, model = self.context.folders, weights.model
        options = {"quantization": model.quantization}
        manifest = Manifest(
            CHECKPOINT_FORMAT,
            alias.id,
            model.name,
            weights.step,
            0,
            model.revision,
            resumable=False,
            options=options,
        )
        async with folders.writing(folders.version(alias.id, version.number), sync=True) as staging:
            await asyncio.to_thread(
                copy_model_files, (weights.adapter or model.folder).path, staging, folders
            )
            (staging / MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))
            if model.other_template:
                (staging / CHAT_TEMPLATE_FILE).write_text(model.other_template, "utf-8")

    async def delete_given_up(self, alias: AliasRecord) -> None:
        """Weights stay for as long as a reply is being sampled from them, or something is built on them."""
        folders, policies = self.context.folders, self.context.policies
        kept = {folders.version(alias.id, each.number) for each in alias.versions if each.is_kept}
        for folder in set(folders.run(alias.id).glob("versions/*")) - kept:
            is_idle = set(policies.loaded_from(folder)) <= set(policies.idle())
            if is_idle and not self.context.database.built_on(folder, None):
                policies.unload_under(folder)
                await folders.remove([folder])


def with_version(alias: AliasRecord, version: Version) -> AliasRecord:
    return replace(
        alias, versions=[*alias.versions[: version.number - 1], version, *alias.versions[version.number :]]
    )


def _is_current(weights: Weights) -> bool:
    return (weights.adapter or weights.model.folder).is_current and weights.model.folder.is_current


async def _described(weights: Weights, source: str, number: int) -> Version:
    model = weights.model
    is_on_the_hub = not Path(model.name).is_absolute()
    return Version(
        number=number,
        source=source,
        created_at=time.time(),
        step=weights.step,
        context_length=model.context_length,
        identity=_digest(
            [await fingerprint_of(weights), model.chat.tokenizer.chat_template, model.quantization]
        ),
        vocabulary=await asyncio.to_thread(lambda: _digest(model.chat.tokenizer.get_vocab())),
        model=model.name,
        revision=model.revision,
        copy="adapter" if weights.adapter else None if is_on_the_hub else "model",
        chat_template=model.other_template,
        quantization=model.quantization,
        kept_until=0,
    )


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
