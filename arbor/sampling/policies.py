"""Loading models' weights onto inference workers, and keeping recently used ones loaded for reuse."""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from arbor.errors import ArborError, DevicesBusy, ModelNotFound
from arbor.processes.waiting import Gate
from arbor.sampling.models.model import Weights
from arbor.sampling.policy import Policy
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.sampling.workers.pools import Pools

MAX_FIXED_POLICIES = 6
_SAMPLING = "sampling"

# The cache key of loaded weights that no run is training: the id of the run that made them, or the weights,
# followed by those of any helpers.
Key = str | Weights | tuple[Weights, ...]


class Policies:
    def __init__(self, pools: Pools, pool_to_sample: Callable[[Weights], PoolSpec]) -> None:
        self._pools, self._pool_to_sample = pools, pool_to_sample
        # The loaded policies whose weights no run is changing, least recently used first.
        self._fixed: OrderedDict[Key, Policy] = OrderedDict()
        # Who is using each loaded policy, in words, for the error that tells other users the GPUs are busy.
        self._holders: dict[Policy, str] = {}
        # Aliases' requests pass through this gate, so that they wait while their workers are replaced.
        self.alias_gate = Gate()
        # The id and the weights of the alias that was sampled last. Others cannot take its workers.
        self._reserved: tuple[str, Weights] | None = None

    def make_room(self, spec: PoolSpec) -> bool:
        """Unload idle cached models until workers for `spec` exist or can start. False if that fails."""
        while not self._pools.suiting(spec) and self._pools.crowded:
            if not (idle := self._evictable()):
                return False
            self.unload([idle[0]])
        return True

    def require_room(self, spec: PoolSpec) -> None:
        if not self.make_room(spec):
            holders = sorted(
                f"{holder} {_label(policy.pool.spec)}"
                for policy, holder in self._holders.items()
                if not policy.pool.failure.done()
            )
            raise DevicesBusy(
                f"the devices have room for {self._pools.limit} model(s) (limits.models), and are held by "
                f"{', '.join(dict.fromkeys(holders))}, until those end or go idle"
            )

    def open(self, weights: Weights, spec: PoolSpec, holder: str, max_staleness: int | None = None) -> Policy:
        """Start serving `weights` on suitable workers. The caller must later call `keep` or `release`."""
        self.require_room(spec)
        policy = Policy(self._pools.acquire(spec), weights, max_staleness)
        self._holders[policy] = holder
        return policy

    def release(self, policy: Policy, cause: ArborError) -> None:
        del self._holders[policy]
        policy.close(cause)
        self._pools.release(policy.pool)

    def fixed(self, key: Key, weights: Weights, spec: PoolSpec | None = None) -> Policy:
        """Serve weights that no run trains, reusing them if loaded. `spec` overrides the workers' setup."""
        if key in self._fixed and self._fixed[key].broken:
            self.unload([key])
        if key not in self._fixed:
            self.keep(key, self.open(weights, spec or self._pool_to_sample(weights), _SAMPLING))
        self._fixed.move_to_end(key)
        return self._fixed[key]

    def for_alias(self, alias_id: str, weights: Weights, spec: PoolSpec | None = None) -> Policy:
        """`fixed`, and the workers are reserved. Only the alias that was sampled last has a reservation."""
        self.unreserve(alias_id)
        policy = self.fixed(weights, weights, spec)
        self._reserved, self._holders[policy] = (alias_id, weights), "an alias"
        return policy

    def unreserve(self, alias_id: str) -> bool:
        """Returns whether the alias's workers were reserved."""
        if not (self._reserved and self._reserved[0] == alias_id):
            return False
        self._reserved = None
        return True

    def is_loaded(self, key: Key) -> bool:
        return key in self._fixed

    def has_room_for_both(self, old: PoolSpec, new: PoolSpec) -> bool:
        pool = self._pools.suiting(new)
        return bool(pool and pool is self._pools.suiting(old)) or (
            self._pools.limit > 1 and self.make_room(new)
        )

    async def share_with_alias(self, spec: PoolSpec) -> None:
        """If an alias's workers are in the way of `spec`, replace them with workers that serve both."""
        if self._alias_in_the_way_of(spec):
            async with self.alias_gate.closed():
                if reserved := self._alias_in_the_way_of(spec):
                    self._reserved = None
                    self.for_alias(*reserved, spec if self.make_room(spec) else None)

    def _alias_in_the_way_of(self, spec: PoolSpec) -> tuple[str, Weights] | None:
        if not self._reserved or self.make_room(spec):
            return None
        _, weights = self._reserved
        sharers = (policy for policy in self._holders if policy.pool is self._fixed[weights].pool)
        no_run_shares = all(policy in self._fixed.values() for policy in sharers)
        return self._reserved if no_run_shares and spec.suits(self._pool_to_sample(weights)) else None

    def keep(self, key: Key, policy: Policy) -> None:
        """Cache an open policy whose weights will not change again, evicting idle policies if need be."""
        self.unload([key])
        while len(self._fixed) >= MAX_FIXED_POLICIES and (idle := self._evictable()):
            self.unload([idle[0]])
        self._fixed[key] = policy
        self._holders[policy] = _SAMPLING

    def idle(self, seconds: float = 0) -> list[Key]:
        """The keys of the cached models that have been unused for `seconds`, least recently used first."""
        return [key for key, policy in self._fixed.items() if policy.activity.idle(seconds)]

    def _evictable(self) -> list[Key]:
        return [key for key in self.idle() if not (self._reserved and self._reserved[1] == key)]

    def unload(self, keys: list[Key]) -> None:
        if self._reserved and self._reserved[1] in keys:
            self._reserved = None
        for key in self._fixed.keys() & keys:
            self.release(self._fixed.pop(key), ModelNotFound("the model was unloaded or deleted"))

    def loaded_from(self, folder: Path) -> list[Key]:
        """The keys of the cached models and adapters whose files lie within this folder."""

        def paths(key: Key) -> list[Path]:
            loaded = [] if isinstance(key, str) else key if isinstance(key, tuple) else [key]
            return [part.path for each in loaded for part in (each.model.folder, each.adapter) if part]

        return [
            key for key in self._fixed if any(each.is_relative_to(folder.resolve()) for each in paths(key))
        ]

    def unload_under(self, folder: Path) -> None:
        self.unload(self.loaded_from(folder))

    async def close(self) -> None:
        await self._pools.close()


def _label(spec: PoolSpec) -> str:
    """Name a pool's model in an error that other users may read, without revealing a local model's path."""
    model = "a local model" if Path(spec.model.name).is_absolute() else spec.model.name
    return f"on the full weights of {model}" if spec.exclusive else f"on {model}"
