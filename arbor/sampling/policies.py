"""Every policy that the server serves: live runs', and a few recently used fixed ones."""

from collections import OrderedDict
from dataclasses import dataclass, replace

from arbor.config.run import RunOptions
from arbor.errors import DevicesBusy, ModelNotFound
from arbor.processes.devices import Layout
from arbor.processes.memory import check_workers_fit
from arbor.processes.waiting import Chores
from arbor.sampling.engines import PoolSpec
from arbor.sampling.models import Model, Models, Weights
from arbor.sampling.policy import Policy
from arbor.sampling.pools import Pools
from arbor.store.storage import Storage

MAX_FIXED_POLICIES = 6


@dataclass(frozen=True)
class LiveRun:
    id: str
    model: Model
    options: RunOptions
    policy: Policy


class Policies:
    def __init__(self, pools: Pools, storage: Storage, layout: Layout) -> None:
        self.models = Models()
        self.live: dict[str, LiveRun] = {}
        self._pools, self._storage, self._layout = pools, storage, layout
        # By an ended run's id or by the weights themselves; least recently used first.
        self._fixed: OrderedDict[str | Weights, Policy] = OrderedDict()
        self._chores = Chores()

    async def weights(self, name: str) -> Weights:
        """What a name stands for, without starting a worker. For a live run, what it began from."""
        if run := self.live.get(name):
            return Weights(run.model)
        if not (record := self._storage.database.run(name)):
            return await self.models.find(name)
        folder = self._storage.folders.version(record.id, record.weights_version)
        if record.weights_version and not folder.is_dir():
            raise ModelNotFound(f"the weights of run {name} were deleted from {folder}")
        found = await self.models.find(str(folder) if record.weights_version else record.model)
        return replace(found, step=record.policy_version)

    def run_serving(self, name: str, weights: Weights) -> LiveRun | None:
        """The run with this name, or else the newest that still has this base model's weights."""
        if name in self.live or self._storage.database.run(name):
            return self.live.get(name)
        untrained = (run for run in reversed(self.live.values()) if run.policy.untrained)
        return next((run for run in untrained if Weights(run.model) == weights), None)

    async def fixed(self, name: str) -> Policy:
        weights = await self.weights(name)
        key = self._key(name, weights)
        if key in self._fixed and self._fixed[key].broken:
            self._drop(key)
        policy = self._fixed.pop(key, None) or self._open(weights, self._fixed_spec(weights))
        self._keep(key, policy)
        return policy

    def _key(self, name: str, weights: Weights) -> str | Weights:
        return name if self._storage.database.run(name) else weights

    async def unload_idle(self, name: str | None) -> int:
        """Drop the fixed policy of this name, or all of them, unless in use. Returns how many."""
        only = name and self._key(name, await self.weights(name))
        keys = [key for key, policy in self._fixed.items() if policy.idle and only in (None, key)]
        for key in keys:
            self._drop(key)
        return len(keys)

    def _fixed_spec(self, weights: Weights) -> PoolSpec:
        check_workers_fit(weights.model.size, self._layout.dtype, self._layout)
        return PoolSpec(weights.model, self._layout.dtype, weights.rank)

    def open_run(self, run_id: str, options: RunOptions, spec: PoolSpec, max_staleness: int) -> Policy:
        policy = self._open(Weights(spec.model), spec, max_staleness)
        self.live[run_id] = LiveRun(run_id, spec.model, options, policy)
        return policy

    def end_run(self, run_id: str, why: str) -> None:
        """Its last version goes on being served, as a fixed policy."""
        policy = self.live.pop(run_id).policy
        policy.freeze(why)
        self._keep(run_id, policy)

    def _open(self, weights: Weights, spec: PoolSpec, max_staleness: int | None = None) -> Policy:
        if not self._pools.suiting(spec):
            while self._pools.crowded and self._drop_oldest_idle():
                pass
            if self._pools.crowded and self._layout.device == "cuda":
                holders = ", ".join(self.live) or "requests to another model"
                raise DevicesBusy(f"the GPUs are held by {holders}; try again when that has ended")
        return Policy(self._pools.acquire(spec), weights, max_staleness)

    def _keep(self, key: str | Weights, policy: Policy) -> None:
        while len(self._fixed) >= MAX_FIXED_POLICIES and self._drop_oldest_idle():
            pass
        self._fixed[key] = policy

    def _drop_oldest_idle(self) -> bool:
        key = next((key for key, policy in self._fixed.items() if policy.idle), None)
        if key is not None:
            self._drop(key)
        return key is not None

    def _drop(self, key: str | Weights) -> None:
        policy = self._fixed.pop(key)
        self._pools.release(policy.pool)
        if policy.pool.users:
            self._chores.start(policy.unload())

    async def close(self) -> None:
        await self._pools.close()
