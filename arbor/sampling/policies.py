"""Loading models' weights onto inference workers, and keeping recently used ones loaded for reuse."""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from arbor.errors import ArborError, DevicesBusy, ModelNotFound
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

    def make_room(self, spec: PoolSpec) -> bool:
        """Unload idle cached models until workers for `spec` exist or can start. False if that fails."""
        while not self._pools.suiting(spec) and self._pools.crowded:
            if not (idle := self.idle()):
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

    def keep(self, key: Key, policy: Policy) -> None:
        """Cache an open policy whose weights will not change again, evicting idle policies if need be."""
        self.unload([key])
        while len(self._fixed) >= MAX_FIXED_POLICIES and (idle := self.idle()):
            self.unload([idle[0]])
        self._fixed[key] = policy
        self._holders[policy] = _SAMPLING

    def idle(self, seconds: float = 0) -> list[Key]:
        """The keys of the cached models that have been unused for `seconds`, least recently used first."""
        return [key for key, policy in self._fixed.items() if policy.activity.idle(seconds)]

    def unload(self, keys: list[Key]) -> None:
        for key in self._fixed.keys() & keys:
            self.release(self._fixed.pop(key), ModelNotFound("the model was unloaded or deleted"))

    def unload_under(self, folder: Path) -> None:
        """Unload from the workers any cached model or adapter whose files lie within this folder."""
        for key in [key for key in self._fixed if not isinstance(key, str)]:
            loaded = key if isinstance(key, tuple) else [key]
            parts = (part for each in loaded for part in (each.model.folder, each.adapter) if part)
            if any(part.path.is_relative_to(folder.resolve()) for part in parts):
                self.unload([key])

    async def close(self) -> None:
        await self._pools.close()


def _label(spec: PoolSpec) -> str:
    """Name a pool's model in an error that other users may read, without revealing a local model's path."""
    model = "a local model" if Path(spec.model.name).is_absolute() else spec.model.name
    return f"on the full weights of {model}" if spec.exclusive else f"on {model}"
