"""Changing aliases. New weights are loaded and tried first, and one write then switches to them."""

import asyncio
import logging
import re
import secrets
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from weakref import WeakValueDictionary

from msgspec.structs import replace

from arbor.errors import ArborError, InUse, InvalidInput, NotFound, PromotionRefused
from arbor.protocol.aliases import ALIAS_KEY_PREFIX, Gate, key_id
from arbor.runs.aliases.serving import ServedAliases
from arbor.runs.aliases.versions import Versions, with_version
from arbor.runs.context import RunContext
from arbor.runs.deletion import refuse_if_built_on
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.alias_table import AliasKey, AliasRecord, Event, Version
from arbor.store.episode_keys import key_digest

log = logging.getLogger(__name__)

_KEPT_EVENTS, _MOST_KEYS = 1000, 100


class Aliases:
    def __init__(self, served: ServedAliases, context: RunContext) -> None:
        self._served, self._context = served, context
        self._catalog, self._policies = context.catalog, context.policies
        self._table, self._versions = context.database.aliases, Versions(context)
        self._locks: WeakValueDictionary[tuple[str | None, str], asyncio.Lock] = WeakValueDictionary()

    def of(self, user: str | None) -> list[AliasRecord]:
        return [alias for alias in self._table.by_id.values() if alias.stack and alias.visible_to(user)]

    def named(self, name: str, user: str | None) -> AliasRecord:
        if not (alias := self._table.serving(name, user)):
            raise NotFound(f"there is no alias {name!r}")
        return alias

    def _lock(self, name: str, user: str | None) -> asyncio.Lock:
        alias = self._table.named(name, user)
        return self._locks.setdefault((alias.owner if alias else user, name), asyncio.Lock())

    async def stage(self, name: str, model: str, user: str | None) -> Version:
        """Fix a model's present weights as a version, which can be evaluated and then promoted."""
        async with self._lock(name, user):
            return await self._versions.stage(self.named(name, user).id, model)

    async def promote(
        self, name: str, model: str, gate: Gate | None, user: str | None, retry_key: str | None
    ) -> AliasRecord:
        async with self._lock(name, user):
            alias = self._table.named(name, user) or self._create(name, user)
            if not (event := _event_of(alias, retry_key)):
                event = await self._promote(alias, model, gate, retry_key)
            if event.action == "refused":
                raise PromotionRefused(f"{name} stays as it is, since {event.gate}")
            return self._table.by_id[alias.id]

    def _create(self, name: str, user: str | None) -> AliasRecord:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
            raise InvalidInput(
                f"an alias's name has up to 64 letters, digits and _.- and begins with a letter or digit, "
                f"unlike {name!r}"
            )
        if self._catalog.run(name, user) or self._catalog.named_run(name, user):
            raise InvalidInput(f"the name {name!r} is a run's; choose another for the alias")
        return self._table.save(
            AliasRecord(id=f"alias-{uuid.uuid4().hex}", name=name, owner=user, created_at=time.time())
        )

    async def _promote(
        self, alias: AliasRecord, model: str, gate: Gate | None, retry_key: str | None
    ) -> Event:
        _require_serving(alias, gate.against if gate else None)
        version = await self._versions.stage(alias.id, model)
        if gate and not gate.is_passed:
            event = Event(time.time(), "refused", version.number, gate, retry_key)
            self._commit(alias.id, event, alias.stack)
            return event
        stack = alias.stack if alias.stack[-1:] == [version.number] else [*alias.stack, version.number]
        async with self._loaded(alias, version):
            event = Event(time.time(), "promoted", version.number, gate, retry_key)
            self._commit(alias.id, event, stack)
        return event

    async def roll_back(
        self, name: str, from_version: int | None, user: str | None, retry_key: str | None
    ) -> AliasRecord:
        async with self._lock(name, user):
            if _event_of(alias := self.named(name, user), retry_key):
                return alias
            _require_serving(alias, from_version)
            if not (stack := alias.stack[:-1]):
                raise InvalidInput(f"the alias {name} has no earlier version to roll back to")
            async with self._loaded(alias, alias.version(stack[-1])):
                return self._commit(
                    alias.id, Event(time.time(), "rolled_back", stack[-1], None, retry_key), stack
                )

    @asynccontextmanager
    async def _loaded(self, alias: AliasRecord, version: Version) -> AsyncIterator[None]:
        """A block in which the version is known to sample. If it displaces the served one, requests wait."""
        old, policies = await self._pool_in_use(alias), self._policies
        weights = await self._catalog.weights_of(alias, version)
        spec = self._context.planner.pool_to_sample(weights)
        displaces = old is not None and not policies.has_room_for_both(old, spec)
        async with policies.alias_gate.closed() if displaces else nullcontext():
            was_in_use = displaces and policies.unreserve(alias.id)
            async with self._served.making_room(alias, weights, idle_seconds=0):
                policy = policies.fixed(weights, weights, spec)
            await policy.try_sampling()
            yield
            if was_in_use:
                policies.for_alias(alias.id, weights)

    async def _pool_in_use(self, alias: AliasRecord) -> PoolSpec | None:
        with suppress(ArborError):  # An alias whose base model is gone must still take other weights.
            if alias.stack:
                return self._context.planner.pool_to_sample(
                    await self._catalog.weights_of(alias, alias.served)
                )
        return None

    def _commit(self, alias_id: str, event: Event, stack: list[int]) -> AliasRecord:
        alias = self._table.by_id[alias_id]
        version = alias.version(event.version)
        if version.kept_until is not None:
            alias = with_version(alias, replace(version, kept_until=0 if event.action == "refused" else None))
        alias = replace(alias, stack=stack, history=[*alias.history, event][-_KEPT_EVENTS:])
        log.info("Alias %s: %s, version %d", alias.name, event.action.replace("_", " "), event.version)
        return self._table.save(_within_its_limit(alias))

    async def configure(self, name: str, settings: dict[str, float], user: str | None) -> AliasRecord:
        async with self._lock(name, user):
            alias = self._table.save(_within_its_limit(replace(self.named(name, user), **settings)))
        await self._served.forget_old_replies(alias)
        return alias

    def create_key(self, name: str, label: str | None, user: str | None) -> str:
        """A key that can only sample the alias and send feedback. Only its digest is stored."""
        alias, key = self.named(name, user), ALIAS_KEY_PREFIX + secrets.token_hex(24)
        if len(alias.keys) >= _MOST_KEYS:
            raise InvalidInput(f"an alias may have {_MOST_KEYS} keys; revoke one")
        stored = AliasKey(key_id(key), key_digest(key), label, time.time())
        self._table.save(replace(alias, keys=[*alias.keys, stored]))
        return key

    def revoke_key(self, revoked_id: str, user: str | None) -> None:
        for alias in self.of(user):
            if (others := [key for key in alias.keys if key.id != revoked_id]) != alias.keys:
                self._table.save(replace(alias, keys=others))
                return
        raise NotFound(f"there is no key {revoked_id!r}")

    async def delete(self, name: str, user: str | None) -> None:
        async with self._lock(name, user):
            await self._delete(self.named(name, user))

    async def _delete(self, alias: AliasRecord) -> None:
        folder = self._context.folders.run(alias.id)
        refuse_if_built_on(self._context.database.built_on(folder, alias.owner), f"the alias {alias.name}")
        async with self._context.folders.deleting([folder]):
            self._table.delete(alias.id)
            self._policies.unreserve(alias.id)
            self._policies.unload_under(folder)
        await self._served.close(alias.id)

    async def tidy(self) -> None:
        """Delete the weights that were given up, and what a first promotion that failed has left."""
        for alias_id in list(self._table.by_id):
            alias = self._table.by_id.get(alias_id)
            if alias and not (lock := self._lock(alias.name, alias.owner)).locked():
                async with lock:
                    await (self._versions.delete_given_up(alias) if alias.stack else self._delete(alias))


def _require_serving(alias: AliasRecord, version: int | None) -> None:
    if version and alias.stack[-1:] != [version]:
        raise InUse(f"{alias.name} has moved on from version {version} meanwhile, and stays as it is now")


def _event_of(alias: AliasRecord, retry_key: str | None) -> Event | None:
    return next((event for event in alias.history if retry_key and event.retry_key == retry_key), None)


def _within_its_limit(alias: AliasRecord) -> AliasRecord:
    if not alias.keep_versions:
        return alias
    stack = alias.stack[-alias.keep_versions :]
    versions = [
        each if each.number in stack or each.kept_until else replace(each, kept_until=0)
        for each in alias.versions
    ]
    return replace(alias, stack=stack, versions=versions)
