"""Sharing the devices out among policies, and keeping a few recently used fixed ones loaded."""

from collections import OrderedDict

from arbor.errors import ArborError, DevicesBusy
from arbor.processes.devices import Layout
from arbor.processes.memory import check_workers_fit
from arbor.sampling.engines import PoolSpec
from arbor.sampling.models import Weights
from arbor.sampling.policy import Policy
from arbor.sampling.pools import Pools

MAX_FIXED_POLICIES = 6

# An ended run's id, or the weights themselves.
Key = str | Weights


class Policies:
    def __init__(self, pools: Pools, layout: Layout) -> None:
        self._pools, self._layout = pools, layout
        # Least recently used first.
        self._fixed: OrderedDict[Key, Policy] = OrderedDict()

    def make_room(self, spec: PoolSpec) -> bool:
        """Unload idle fixed policies until this need can be met. Returns whether it can."""
        while not self._pools.suiting(spec) and self._pools.crowded:
            if not self._drop_oldest_idle():
                return False
        return True

    def require_room(self, spec: PoolSpec) -> None:
        if not self.make_room(spec):
            raise DevicesBusy(
                f"the devices hold {self._pools.limit} model(s) that other runs or requests are using "
                "(limits.models); try again when one has ended or gone idle"
            )

    def open(self, weights: Weights, spec: PoolSpec, max_staleness: int | None = None) -> Policy:
        """The caller owns the policy, until it hands it to `keep` or `release`."""
        self.require_room(spec)
        return Policy(self._pools.acquire(spec), weights, max_staleness)

    def release(self, policy: Policy, cause: ArborError) -> None:
        policy.close(cause)
        self._pools.release(policy.pool)

    def fixed(self, key: Key, weights: Weights) -> Policy:
        if key in self._fixed and self._fixed[key].broken:
            self._drop(key)
        if key not in self._fixed:
            check_workers_fit(weights.model.size, self._layout.dtype, self._layout)
            self.keep(key, self.open(weights, PoolSpec(weights.model, self._layout.dtype, weights.rank)))
        self._fixed.move_to_end(key)
        return self._fixed[key]

    def keep(self, key: Key, policy: Policy) -> None:
        if key in self._fixed:
            self._drop(key)
        while len(self._fixed) >= MAX_FIXED_POLICIES and self._drop_oldest_idle():
            pass
        self._fixed[key] = policy

    def idle(self, seconds: float = 0) -> dict[Key, Policy]:
        return {key: policy for key, policy in self._fixed.items() if policy.activity.idle(seconds)}

    def unload(self, keys: list[Key]) -> None:
        for key in keys:
            self._drop(key)

    def _drop_oldest_idle(self) -> bool:
        oldest = list(self.idle())[:1]
        self.unload(oldest)
        return bool(oldest)

    def _drop(self, key: Key) -> None:
        self.release(self._fixed.pop(key), ArborError("the model was unloaded"))

    async def close(self) -> None:
        await self._pools.close()
