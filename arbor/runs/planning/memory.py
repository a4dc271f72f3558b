"""Divides a device's memory among an inference worker, its KV cache and a trainer, or says why it cannot.

Not counted: weights in shared memory, and attention scores of models that use transformers' own attention.
"""

from dataclasses import dataclass, replace

from arbor.config.basics import GIB
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.runs.planning.trainer_memory import TrainerMemory
from arbor.sampling.workers.engines.engine import MIN_CACHE_TOKENS, Setup, WorkerPlan
from arbor.sampling.workers.pool_spec import Room

# The share of a device's memory that a plan may use. CPU and MPS memory also holds other programs.
_USABLE = {"cuda": 0.99, "mps": 0.95, "cpu": 0.95}
# The share of a GPU machine's main memory that long rollouts' keys and values may take.
_SHARE_FOR_KEYS = 0.75
# If a KV cache of this many tokens does not fit beside training, it is freed during each training step.
_GOOD_CACHE_TOKENS = 32768
# The KV cache is not shrunk below this many tokens just to make room for a second run, or for the experts.
FAIR_CACHE_TOKENS = 16384
# The share of a device that a helper's workers may spend on speed: on a larger cache, and on faster settings.
_HELPERS_EXTRA_SHARE = 0.05


class DoesNotFit(InvalidInput):
    pass


@dataclass(frozen=True)
class Memory:
    layout: Layout
    # The config's `inference.release_cache`: whether workers free their cache during training steps.
    release_cache: bool | None

    def plan_workers(self, setups: list[Setup], trainer: TrainerMemory | None) -> WorkerPlan:
        """Pick the first worker setup with room for a large enough KV cache. Raises if none fits at all."""
        self._require_fit(setups[-1], trainer)
        if trainer and self._shares_a_gpu:
            plan = self._plan_beside_trainer(setups, trainer)
        else:
            plans = [self._plan_alone(setup) for setup in setups]
            plan = next(
                (each for each in plans if each.cache_tokens >= each.setup.wanted_cache_tokens), plans[-1]
            )
        if plan.cache_tokens < plan.setup.serves.context:
            raise DoesNotFit(f"the cache has room for only {plan.cache_tokens:,} tokens.")
        return plan

    def plan_helper(self, setups: list[Setup]) -> WorkerPlan:
        """A helper's workers get little memory, since all that they take is lost to the policy."""
        extra = _HELPERS_EXTRA_SHARE * self._workers_capacity
        setup = next(each for each in setups if each.fixed_bytes <= setups[-1].fixed_bytes + extra)
        tokens = max(FAIR_CACHE_TOKENS, setup.serves.context, extra / setup.token_bytes)
        return WorkerPlan(replace(setup, lent_bytes=0), _cache_tokens(setup, tokens), shares_the_device=True)

    def room_beside(self, trainer: TrainerMemory) -> Room:
        if not self._shares_a_gpu:
            return Room()
        room = self._trainers_capacity - trainer.resident_bytes
        return Room(room, room - trainer.least_step_bytes)

    def room_for_a_step(self, trainer: TrainerMemory, workers: WorkerPlan) -> float:
        """The bytes that each rank has for a training step, after its weights and any inference worker."""
        ranks, beside = self._processes_on_a_device
        worker = workers.bytes_during_steps if self._shares_a_gpu else _least_bytes(workers.setup)
        return (self._trainers_capacity - beside * worker) / ranks - _resident_bytes(trainer, workers.setup)

    def require_room_for_keys(self, needed: float, trainer: TrainerMemory, workers: WorkerPlan) -> None:
        layout = self.layout
        if layout.device != "cuda":
            room = self.room_for_a_step(trainer, workers) - trainer.least_step_bytes
        elif layout.is_local and layout.hardware.memory:
            room = _SHARE_FOR_KEYS * layout.hardware.memory / layout.ranks
        else:
            return  # The main memory of another machine is not known.
        if needed > room:
            raise DoesNotFit(
                f"their keys and values need {needed / GIB:.1f} GiB of main memory, "
                f"and {room / GIB:.1f} GiB is usable."
            )

    def _plan_alone(self, setup: Setup) -> WorkerPlan:
        room = (self._workers_capacity - setup.fixed_bytes) / setup.token_bytes
        releases = bool(self.release_cache) and setup.engine.can_release_cache
        return WorkerPlan(setup, _cache_tokens(setup, room), bool(setup.helper_bytes), releases)

    def _plan_beside_trainer(self, setups: list[Setup], trainer: TrainerMemory) -> WorkerPlan:
        capacity = min(self._trainers_capacity, self._workers_capacity) - _resident_bytes(trainer, setups[0])
        releases = self._may_release(setups[0])
        # First choice: half the free memory is enough both for a permanent KV cache and for fast training.
        for setup in [] if releases and self.release_cache else setups:
            room = capacity - setup.fixed_bytes
            good = max(setup.wanted_cache_tokens, _GOOD_CACHE_TOKENS) * setup.token_bytes
            if room / 2 >= max(good, trainer.good_step_bytes):
                # The cache gives up some of its half if that spares the trainer all checkpointing.
                spare = room - trainer.best_step_bytes
                cache = spare if good <= spare < room / 2 else room / 2
                return WorkerPlan(setup, _cache_tokens(setup, cache / setup.token_bytes), True)
        for setup in setups:
            room = capacity - setup.fixed_bytes
            beyond_a_step = room - trainer.least_step_bytes
            most = 0.9 * (room if releases else beyond_a_step)
            cache = most if releases else min(room / 2, most)
            # Room is left for one more adapter, so that a second run can share the workers.
            with_a_neighbour = room - 1.25 * trainer.adapter_bytes
            cache = min(cache, max(with_a_neighbour, FAIR_CACHE_TOKENS * setup.token_bytes))
            cache = max(cache, min(most, (setup.serves.context + 1) * setup.token_bytes))
            if beyond_a_step >= 0 and cache >= setup.wanted_cache_tokens * setup.token_bytes:
                break
        return WorkerPlan(setup, _cache_tokens(setup, cache / setup.token_bytes), True, releases)

    def _require_fit(self, setup: Setup, trainer: TrainerMemory | None) -> None:
        layout, (ranks, beside) = self.layout, self._processes_on_a_device
        on_gpus, cache = layout.device == "cuda", MIN_CACHE_TOKENS * setup.token_bytes
        sampling, workers = _least_bytes(setup) - setup.helper_bytes, 1 if on_gpus else beside
        for_helpers = ["use a smaller helper, or one on the run's base model"] if setup.helper_bytes else []
        _require_room(
            {"sampling": workers * sampling, "helpers": workers * setup.helper_bytes},
            self._workers_capacity,
            for_helpers + (["raise inference.tensor_parallel"] if len(layout.hardware.gpus) > 1 else []),
        )
        if trainer:
            step = trainer.least_step_bytes
            # If the KV cache is freed during training steps, activations can reuse its memory.
            reused = min(step, cache) if self._shares_a_gpu and self._may_release(setup) else 0
            needs = {
                "weights and optimizer": ranks * (trainer.resident_bytes - trainer.teacher_bytes),
                "the teacher": ranks * trainer.teacher_bytes,
                "activations": ranks * step,
                "sampling": beside * (sampling - reused) - ranks * setup.lent_bytes,
                "helpers": beside * setup.helper_bytes,
            }
            _require_room(
                needs, self._trainers_capacity, (for_helpers if beside else []) + self._advice(trainer, setup)
            )

    def _advice(self, trainer: TrainerMemory, setup: Setup) -> list[str]:
        options, layout = trainer.options, self.layout
        advice = []
        if not options.adapter:
            advice.append("train an adapter (lora: true)")
        elif layout.lenders and not setup.lent_bytes:
            advice.append("set inference.engine: auto, so that sampling and training can share the weights")
        if trainer.adapts_experts:
            advice.append("lower the adapter's rank, or leave out the experts")
        if trainer.teacher and trainer.teacher.parameters:
            advice.append("use a smaller teacher")
        if options.gradient_checkpointing is False:
            advice.append("set gradient_checkpointing: true")
        if options.micro_batch_tokens:
            advice.append("lower micro_batch_tokens")
        if layout.device == "cuda":
            would_help = not (layout.sharded or layout.shares_devices)
            advice.append("use more GPUs with training.fsdp: true" if would_help else "use more GPUs")
            if layout.shares_devices and len(layout.hardware.gpus) > 1:
                advice.append("give training and inference separate GPUs")
        return advice

    def _may_release(self, setup: Setup) -> bool:
        return setup.engine.can_release_cache and self.release_cache is not False

    @property
    def _shares_a_gpu(self) -> bool:
        return self.layout.shares_devices and self.layout.device != "cpu"

    @property
    def _processes_on_a_device(self) -> tuple[int, int]:
        """How many ranks and how many workers share a trainer's device. Without CUDA, all of them do."""
        layout = self.layout
        if layout.device == "cuda":
            return 1, int(layout.shares_devices)
        return layout.ranks, len(layout.workers)

    @property
    def _workers_capacity(self) -> float:
        return _USABLE[self.layout.device] * self.layout.worker_memory

    @property
    def _trainers_capacity(self) -> float:
        return _USABLE[self.layout.device] * self.layout.device_memory(self.layout.training_gpus)


def _resident_bytes(trainer: TrainerMemory, setup: Setup) -> float:
    return trainer.resident_bytes - setup.lent_bytes


def _least_bytes(setup: Setup) -> float:
    return setup.fixed_bytes + MIN_CACHE_TOKENS * setup.token_bytes


def _cache_tokens(setup: Setup, room: float) -> int:
    return int(min(max(room, MIN_CACHE_TOKENS), setup.most_cache_tokens))


def _require_room(needs: dict[str, float], capacity: float, advice: list[str]) -> None:
    if sum(needs.values()) > capacity:
        parts = ", ".join(f"{amount / GIB:.1f} for {name}" for name, amount in needs.items() if amount)
        remedies = ", or ".join([*advice, "use a smaller model"])
        raise DoesNotFit(
            f"this does not fit: it needs about {sum(needs.values()) / GIB:.1f} GiB on one device "
            f"({parts}), and {capacity / GIB:.1f} GiB is usable. To make it fit: {remedies}."
        )
