"""The worker's forward passes over the KV cache. On a GPU, short ones are replayed from CUDA graphs."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Indices
from arbor.modeling.model import LanguageModel
from arbor.modeling.recurrence import Handover, Recurrence, TreeRecurrence
from arbor.modeling.tensors import padded_size, send
from arbor.modeling.tree_pass import TreePass
from arbor.worker.adapter_buffers import AdapterBuffer
from arbor.worker.cuda_graphs import GraphRecorder
from arbor.worker.experts import experts_that_never_wait
from arbor.worker.recurrent_states import RecurrentStates, StepRecurrence
from arbor.worker.row import FIELDS, LANE, OWNER, POSITION, SLOT, STATE, TOKEN, Row, SlotTable, TableAttention
from arbor.worker.sequence import MAX_BATCH, SPARE_LANE

GRAPHS = "CUDA graphs"
# A decoding step is padded to one of these numbers of tokens, each of which has its own CUDA graph.
STEP_SIZES = (4, 16, 32, 64, 128, MAX_BATCH)
# The most extra key reads allowed when a prefill uses decoding's CUDA graph, which reads them per token.
_MOST_KEYS_FOR_PROMPTS = 2**19


class ForwardPasses:
    """Runs the model over the KV cache, either to prefill prompts or to decode one token per sequence."""

    def __init__(self, model: LanguageModel, capacity: int, states: RecurrentStates) -> None:
        self._model, self._capacity, self._states = model, capacity, states
        self.table = SlotTable(capacity, model.device if model.has_fast_paths else None)
        # The KV cache, by attention layer. Padding tokens write to an extra entry at its end.
        self._keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        self._padding = np.zeros((len(FIELDS), 1), np.int64)
        self._padding[[SLOT, LANE, STATE], 0] = capacity, SPARE_LANE, states.of_lane[SPARE_LANE]
        # CUDA graphs by LoRA matrices and batch size: each one's input tensor and its replay function.
        self._graphs: dict[tuple[AdapterBuffer, int], tuple[Tensor, Callable[[], Tensor]]] = {}
        self._step_bounds = torch.arange(MAX_BATCH + 1, device=model.device)

    def step(self, row: Row, adapters: AdapterBuffer) -> Tensor:
        """Run a decoding step. Returns each token's final hidden state, and then those of any padding."""
        tokens, paths = row.fields.shape[1], self._model.fast_paths
        if GRAPHS in paths.proven:
            size = next(each for each in STEP_SIZES if each >= tokens)
            try:
                if (adapters, size) not in self._graphs:
                    self._graphs[adapters, size] = self._capture(size, adapters)
            except Exception as error:
                self.drop_graphs()
                if not isinstance(error, torch.OutOfMemoryError):  # A lack of memory may be temporary.
                    paths.give_up(GRAPHS, error)
            else:
                inputs, replay = self._graphs[adapters, size]
                inputs.copy_(send(self._padded(row.fields, size), inputs.device))
                return replay()
        return self._step(row, self._inputs_on_device(row), adapters)

    def prefill(self, row: Row, adapters: AdapterBuffer, handover: Handover | None) -> Tensor:
        """Run a pass with prompt tokens. `handover` loads and saves a hybrid model's recurrent states."""
        if not handover and self._suits_a_graph(row):
            return self.step(row, adapters)
        inputs = self._inputs_on_device(row)
        attention = TableAttention(self._model.fast_paths, self.table, row, inputs, None)
        recurrence = TreeRecurrence(attention.branches, handover) if handover else None
        return self._forward(inputs, adapters, attention, recurrence)

    def drop_graphs(self) -> None:
        """Drop all CUDA graphs together, since freeing one frees the cuBLAS workspace that all use."""
        self._graphs.clear()

    def _suits_a_graph(self, row: Row) -> bool:
        """Whether a prefill is short enough to replay a decoding CUDA graph, as an agent's turn often is."""
        tokens = row.fields.shape[1]
        if GRAPHS not in self._model.fast_paths.proven or tokens > STEP_SIZES[-1]:
            return False
        read_again = row.fields[POSITION].sum() - row.fields[POSITION, row.bounds[:-1]].sum()
        return bool(read_again <= _MOST_KEYS_FOR_PROMPTS)

    def _capture(self, size: int, adapters: AdapterBuffer) -> tuple[Tensor, Callable[[], Tensor]]:
        """Capture a decoding step's CUDA graph on padding tokens, so that no real sequence is changed."""
        row = Row(self._padding.repeat(size, 1), np.arange(size + 1))
        inputs = send(row.fields, self._model.device).clone()
        adapters.adapter.side_stream = self._recorder.side_stream
        try:
            with experts_that_never_wait(self._model):
                return inputs, self._recorder.record(partial(self._step, row, inputs, adapters))
        finally:
            adapters.adapter.side_stream = None

    @cached_property
    def _recorder(self) -> GraphRecorder:
        return GraphRecorder(self._model.device)

    def _step(self, row: Row, inputs: Tensor, adapters: AdapterBuffer) -> Tensor:
        bounds = self._step_bounds[: inputs.shape[1] + 1]
        attention = TableAttention(self._model.fast_paths, self.table, row, inputs, bounds)
        return self._forward(inputs, adapters, attention, StepRecurrence(self._states, inputs[STATE]))

    def _forward(
        self,
        inputs: Tensor,
        adapters: AdapterBuffer,
        attention: TableAttention,
        recurrence: Recurrence | None,
    ) -> Tensor:
        def store(mixer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if mixer not in self._keys_and_values:
                keys, values = (like.new_empty(self._capacity + 1, *like.shape[1:]) for like in (key, value))
                self._keys_and_values[mixer] = keys, values
            keys, values = self._keys_and_values[mixer]
            return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

        slots = inputs[SLOT]
        if self.table.on_device is not None:
            self.table.on_device[inputs[LANE], inputs[POSITION]] = slots.int()
        adapters.use_for(inputs[OWNER])
        return self._model.tree_states(inputs[TOKEN], TreePass(attention, store, recurrence))

    def _inputs_on_device(self, row: Row) -> Tensor:
        device = self._model.device
        return send(self._padded(row.fields, padded_size(row.fields.shape[1], device)), device)

    def _padded(self, fields: Indices, size: int) -> Indices:
        return np.concatenate([fields, self._padding.repeat(size - fields.shape[1], 1)], axis=1)
