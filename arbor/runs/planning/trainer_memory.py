"""Estimates the memory of a trainer's rank, and chooses the fastest micro-batches that fit."""

from dataclasses import dataclass, replace

from msgspec import structs

from arbor.config.basics import BYTES, GIB, DType
from arbor.config.run import RunOptions
from arbor.processes.devices import Layout
from arbor.protocol.messages import Create
from arbor.protocol.pass_costs import logits_per_chunk, longest_pass, pass_time, recomputed_share
from arbor.sampling.models.size import ModelSize
from arbor.store.records import Teacher

# What a rank needs beyond its tensors: the CUDA context always, and kernels' workspace during a step.
_CONTEXT_BYTES = {"cuda": 0.75 * GIB, "cpu": 0.25 * GIB, "mps": 0.25 * GIB}
_WORKSPACE_BYTES = {"cuda": 0.6 * GIB, "cpu": 0.1 * GIB, "mps": 0.1 * GIB}
# A logit's memory covers the head's output, its gradient, and the fp32 tensors between the two.
_BYTES_PER_LOGIT = 10
# The share of free memory planned for activations. The rest covers errors of the estimate.
_SHARE_FOR_ACTIVATIONS = 0.9

# The micro-batch sizes to choose from. A CPU is as fast with small ones, and shares its memory.
_SIZES_ON_A_GPU, _SIZES_ELSEWHERE = (32768, 16384, 8192, 4096, 2048, 1024, 512), (768, 512)
_GOOD_TOKENS = 8192
_MOST_HELD_MICRO_BATCHES = 6
# The share of a pass's time that is added by checkpointing every layer.
_COST_OF_RECOMPUTING = 0.45
# The work (parameters times tokens) that an H100 trains while Python launches one layer's kernels. Other
# GPUs' speeds are unknown, so they are assumed to be in proportion to their memory.
_WORK_PER_LAYERS_OVERHEAD, _MEMORY_OF_AN_H100 = 9e11, 80 * GIB


@dataclass(frozen=True)
class MicroBatches:
    """The tokens in a micro-batch and how much gradient checkpointing to use, as sent to the trainer."""

    tokens: int
    # Whether all layers are checkpointed, however few tokens a pass has.
    checkpointing: bool
    held_tokens: int = 0
    saved_by_checkpointing: float = 0.75
    overhead_tokens: int = 0
    memory_of_fast_paths: float = 1.0
    longest_pass: int = 0
    tokens_on_device: int | None = None

    @property
    def recomputed(self) -> float:
        """The share of the layers that a full micro-batch computes again."""
        held = self.held_tokens or self.tokens
        return 1 if self.checkpointing else recomputed_share(self.tokens, held, self.saved_by_checkpointing)

    @property
    def checkpoints_some_layers(self) -> bool:
        return self.recomputed > 0

    @property
    def time_per_token(self) -> float:
        once = pass_time(self.tokens, self.overhead_tokens) / self.tokens
        return once * (1 + _COST_OF_RECOMPUTING * self.recomputed)

    def applied_to(self, settings: Create) -> Create:
        return structs.replace(
            settings,
            micro_batch_tokens=self.tokens,
            gradient_checkpointing=self.checkpointing,
            held_tokens=self.held_tokens,
            saved_by_checkpointing=self.saved_by_checkpointing,
            overhead_tokens=self.overhead_tokens,
            memory_of_fast_paths=self.memory_of_fast_paths,
            longest_pass=self.longest_pass,
            tokens_on_device=self.tokens_on_device,
        )

    def __str__(self) -> str:
        layers = f", with {self.recomputed:.0%} of the layers checkpointed" if self.recomputed else ""
        return f"micro-batches of {self.tokens:,} tokens{layers}"


@dataclass(frozen=True)
class TrainerMemory:
    size: ModelSize
    options: RunOptions
    dtype: DType
    layout: Layout
    # The number of parameters in the run's adapter, or 0 if full weights are trained.
    adapter_parameters: int
    teacher: Teacher | None = None
    adapts_experts: bool = False
    # The tokens of the longest rollout that the plan promises to train, or 0.
    context: int = 0

    @property
    def adapter_bytes(self) -> int:
        """Each parameter has an fp32 weight, gradient, two AdamW moments and, for a KL penalty, a copy."""
        return self.adapter_parameters * (20 if self.options.needs_reference else 16)

    @property
    def teacher_bytes(self) -> float:
        if not (teacher := self.teacher):
            return 0
        return BYTES[self.dtype] * (teacher.adapter_parameters + teacher.parameters / self._shards)

    @property
    def holds_base_model(self) -> bool:
        """Whether the trainer keeps the frozen base model: under an adapter, or as reference or teacher."""
        return bool(
            self.options.adapter
            or self.options.needs_reference
            or (self.teacher and not self.teacher.parameters)
        )

    @property
    def base_model_bytes(self) -> float:
        return self.size.weight_bytes(self.dtype) / self._shards

    @property
    def resident_bytes(self) -> float:
        """The memory that a rank holds even between steps: weights, optimizer, teacher and CUDA context."""
        trained = self.adapter_bytes if self.options.adapter else 16 * self.size.parameters / self._shards
        fixed = (self.base_model_bytes if self.holds_base_model else 0) + self.teacher_bytes
        return trained + fixed + _CONTEXT_BYTES[self.layout.device]

    def step_bytes(self, batches: MicroBatches) -> float:
        """The memory that a training step needs on top of `resident_bytes`."""
        size, width = self.size, BYTES[self.dtype]
        # FSDP holds the embeddings and head in full, and two layers: the current one and the next.
        gathered = size.outer + 2 * (size.parameters - size.outer) / size.layers if self._shards > 1 else 0
        if self.options.adapter:
            # Layers that are not checkpointed keep a copy of their adapter's matrices in 16 bits.
            cast = self.adapter_parameters * (1 - batches.recomputed) if width < 4 else 0
            copies = (gathered + cast) * width + size.unpacking_bytes(self.dtype)
        else:
            # Weights that FSDP has gathered also have a gradient, and an fp32 buffer to sum it over ranks.
            copies = gathered * (2 * width + 4) or (size.parameters * width if width < 4 else 0)
        logits = _BYTES_PER_LOGIT * logits_per_chunk(self.layout.device, batches.tokens)
        return _WORKSPACE_BYTES[self.layout.device] + copies + logits + self.activation_bytes(batches)

    def activation_bytes(self, batches: MicroBatches) -> float:
        size = self.size
        # Full weights are trained in fp32, so the hidden states between layers are fp32 too.
        between = BYTES[self.dtype] if self.options.adapter else 4
        layer = self._layer_activations * (0.6 * BYTES[self.dtype] + 0.4 * between)
        recomputed = batches.recomputed
        kept = size.layers * (recomputed * size.hidden * between + (1 - recomputed) * layer)
        # A teacher's pass has no gradients, and so holds only one layer's activations at a time.
        teachers = self.teacher.layer_activations * BYTES[self.dtype] if self.teacher else 0
        return batches.tokens * max(kept + recomputed * 1.4 * layer, teachers)

    def prefix_bytes(self, batches: MicroBatches) -> float:
        """The memory for the keys and values of a shared prefix of micro-batch size, and their gradients.

        A trainer can compute prefixes again instead of holding them, so no run is refused for this memory.
        """
        return batches.tokens * self._bytes_of_a_held_token

    def reading_bytes(self, tokens: int) -> float:
        """The memory in which a long rollout's part reads one layer's keys and values of `tokens`."""
        size, width = self.size, BYTES[self.dtype]
        # Without FlexAttention, a small block of queries has its scores with all the keys, several times.
        scores = 0 if self.layout.device == "cuda" else 4 * 32 * size.heads * width
        return tokens * (2 * size.key_heads * size.head_size * (4 * width + 4) + scores)

    def waiting_bytes(self, batches: MicroBatches) -> float:
        """The keys, values and their gradients that the longest rollout's parts leave in main memory."""
        if self.context <= batches.longest_pass or self.size.has_mamba_1:
            return 0
        return max(0, self.context - (batches.tokens_on_device or 0)) * self._bytes_of_a_held_token

    @property
    def _bytes_of_a_held_token(self) -> int:
        return self.size.keys_and_values * (BYTES[self.dtype] + 4)

    @property
    def least_step_bytes(self) -> float:
        tokens = max(self._sizes[-1], self.context if self.size.has_mamba_1 else 0)
        return self.step_bytes(self._leanest(tokens)) + self.reading_bytes(self.context)

    @property
    def best_step_bytes(self) -> float:
        """The memory in which micro-batches of a good size need no checkpointing."""
        plain = MicroBatches(min(_GOOD_TOKENS, self._sizes[0]), bool(self._checkpointing))
        fixed = self.step_bytes(plain) - self.activation_bytes(plain)
        return (
            fixed + self._bytes_for_tokens(replace(plain, tokens=plain.tokens + 1)) / _SHARE_FOR_ACTIVATIONS
        )

    @property
    def good_step_bytes(self) -> float:
        """The memory that a training step needs for micro-batches large enough to run at good speed."""
        good = min((tokens for tokens in self._sizes if tokens >= _GOOD_TOKENS), default=None)
        plain = MicroBatches(self._sizes[0], bool(self._checkpointing))
        return self.step_bytes(self._leanest(good) if good else plain) + self.reading_bytes(self.context)

    def micro_batches(self, room: float) -> MicroBatches:
        """The fastest micro-batches that fit in `room` bytes. Larger ones may need more checkpointing."""
        for_parts = room - self.reading_bytes(self.context)
        fitting = [
            size for size in self._sizes if self._tokens_that_fit(self._leanest(size), for_parts) >= size
        ]
        choices = (self._best_of_size(tokens, room) for tokens in fitting or self._sizes[-1:])
        return self._with_parts(min(choices, key=lambda batches: batches.time_per_token), room)

    def _with_parts(self, batches: MicroBatches, room: float) -> MicroBatches:
        """Say which rollouts are cut into parts, and how many of their keys and values stay on the GPU."""
        part = MicroBatches(batches.tokens, True)
        longest = min(max(self._tokens_that_fit(part, room), batches.tokens), longest_pass(batches.tokens))
        free = room - self.step_bytes(part) - self.prefix_bytes(part) - self.reading_bytes(self.context)
        each = self._bytes_of_a_held_token + (0 if self.context else self.reading_bytes(1))
        on_device = (
            max(0, int(_SHARE_FOR_ACTIVATIONS * free / each)) if self.layout.device == "cuda" else None
        )
        return replace(batches, longest_pass=longest, tokens_on_device=on_device)

    def _best_of_size(self, tokens: int, room: float) -> MicroBatches:
        plain, checkpointed = MicroBatches(tokens, False), MicroBatches(tokens, True)
        held = min(self._tokens_that_fit(plain, room), _MOST_HELD_MICRO_BATCHES * tokens)
        # The share of memory that checkpointing saves. The floor is for tiny models, whose estimate is 0.
        saved = max(1 - self._bytes_for_tokens(checkpointed) / self._bytes_for_tokens(plain), 0.01)
        fast = self._layer_activations / (self.size.layer_activations + self._experts_inputs)
        least_held = tokens if self._checkpointing is False else 1
        batches = MicroBatches(tokens, False, max(held, least_held), saved, self._overhead_tokens, fast)
        return replace(batches, checkpointing=self._checkpointing or batches.recomputed == 1)

    def _tokens_that_fit(self, batches: MicroBatches, room: float) -> int:
        free = room - (self.step_bytes(batches) - self.activation_bytes(batches))
        return int(batches.tokens * _SHARE_FOR_ACTIVATIONS * free / self._bytes_for_tokens(batches))

    def _bytes_for_tokens(self, batches: MicroBatches) -> float:
        return self.activation_bytes(batches) + self.prefix_bytes(batches)

    def _leanest(self, tokens: int) -> MicroBatches:
        return MicroBatches(tokens, self._checkpointing is not False)

    @property
    def _layer_activations(self) -> int:
        own = (
            self.size.fused_layer_activations if self.layout.device == "cuda" else self.size.layer_activations
        )
        return own + self._experts_inputs

    @property
    def _experts_inputs(self) -> int:
        return self.size.experts_inputs if self.adapts_experts else 0

    @property
    def _sizes(self) -> tuple[int, ...]:
        tokens = self.options.micro_batch_tokens
        if tokens:
            return (tokens,)
        return _SIZES_ON_A_GPU if self.layout.device == "cuda" else _SIZES_ELSEWHERE

    @property
    def _checkpointing(self) -> bool | None:
        """Whether all layers must be checkpointed, or None to checkpoint only as many as memory requires."""
        chosen = self.options.gradient_checkpointing
        if chosen is None and self.layout.sharded and self.layout.device == "cuda":
            return True  # A sharded trainer cannot retry after running out of memory on a long rollout.
        return chosen

    @property
    def _overhead_tokens(self) -> int:
        if self.layout.device != "cuda":
            return 0
        speed = self.layout.device_memory(self.layout.training_gpus) / _MEMORY_OF_AN_H100
        return int(speed * _WORK_PER_LAYERS_OVERHEAD * self.size.layers / self.size.active_parameters)

    @property
    def _shards(self) -> int:
        return self.layout.ranks if self.layout.sharded else 1
