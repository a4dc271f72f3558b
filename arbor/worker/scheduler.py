"""Continuous batching: requests join and leave between forward passes."""

import bisect
import itertools
import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from weakref import WeakSet

import msgspec
import torch

from arbor.errors import ArborError, InvalidInput
from arbor.modeling.adapters import Adapter, read_adapter
from arbor.modeling.grammars import Grammars
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import empty_cache
from arbor.worker import prepacking
from arbor.worker.adapter_buffers import is_finite
from arbor.worker.prompt_scores import score_prompt
from arbor.worker.proof import prove_fast_paths
from arbor.worker.row_runner import RowRunner
from arbor.worker.sampling import BatchSampler
from arbor.worker.sequence import MAX_BATCH, SPARE_LANE, GenerateRequest, Sequence
from arbor.worker.stopping import Stopping
from arbor.worker.tree_runner import TOKENS_PER_PASS, TreeRunner

_DIVERGED = "the model's logits are not finite: its weights have diverged"
# Decoding steps between calls of `empty_cache`, since MPS keeps a compiled graph for every shape it meets.
_STEPS_PER_EMPTYING = 512

FutureReply = Future[dict[str, Any]]


def _is_transient(error: Exception) -> bool:
    """Whether an error is the machine's fault, like a lack of memory or a failed read, not the caller's."""
    if isinstance(error, FileNotFoundError):
        return False
    return isinstance(error, MemoryError | OSError | RuntimeError)


class Scheduler:
    """One thread keeps calling `iterate`. Any thread may call the other methods, which queue their work."""

    def __init__(
        self, model: LanguageModel, tokenizer: Any, capacity: int, tokens_per_pass: int = TOKENS_PER_PASS
    ) -> None:
        self.capacity = capacity
        self.weight_version = "default"
        self.adapters: dict[str, Adapter] = {}
        self._base = Adapter()
        self._model = model
        configured = model.module.generation_config.eos_token_id
        end_tokens = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
        self._stopping = Stopping(tokenizer, end_tokens - {None}, model.config.vocab_size)
        self._grammars = Grammars(tokenizer, model.config.vocab_size)
        self._sampler = BatchSampler(model.config.vocab_size, model.device)
        prepacking.pack(model)
        if model.has_fast_paths:
            prove_fast_paths(model)
        self._runner = (
            TreeRunner(model, capacity, tokens_per_pass) if model.takes_trees else RowRunner(model, capacity)
        )
        # All unfinished sequences, by priority and then age. The first MAX_BATCH of them run.
        self._sequences: list[Sequence] = []
        self._running: list[Sequence] = []
        self._free_lanes = list(reversed(range(MAX_BATCH)))
        self._diverged: WeakSet[Adapter] = WeakSet()
        self._is_paused = False
        self._steps = itertools.count(1)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    @torch.inference_mode()
    def iterate(self) -> None:
        """Take in what has arrived, waiting if there is nothing to do, then advance every sequence."""
        if self._is_paused or not self._sequences:
            self._inbox.get()()
        while not self._inbox.empty():
            self._inbox.get()()
        if not self._is_paused:
            self._step()
        if next(self._steps) % _STEPS_PER_EMPTYING == 0:
            empty_cache(self._model.device)

    def generate(
        self, request: GenerateRequest, listen: Callable[[dict[str, Any]], object] | None = None
    ) -> FutureReply:
        def admit(reply: FutureReply) -> None:
            self._check(request)
            adapter = self._base if request.lora_path is None else self._adapter(request.lora_path)
            if adapter in self._diverged:
                reply.set_exception(ArborError(_DIVERGED))
                return
            grammar = request.sampling_params.ebnf
            matcher = None if grammar is None else self._grammars.matcher(grammar)
            scores = score_prompt(self._model, adapter, request) if request.logprob_start_len >= 0 else {}
            sequence = Sequence(request, adapter, reply, matcher, listen, scores)
            bisect.insort(self._sequences, sequence, key=lambda each: each.precedence)

        return self._submit(admit)

    def abort(self, reply: FutureReply) -> None:
        """Stop working on a request whose client has gone."""

        def drop() -> None:
            for sequence in self._sequences:
                if sequence.reply is reply:
                    self._remove(sequence)
                    break

        if not reply.done():
            self._inbox.put(drop)

    @property
    def running(self) -> int:
        return len(self._sequences)

    @property
    def warnings(self) -> list[str]:
        return self._model.fast_paths.warnings("sampling")

    def load_adapter(self, name: str, folder: Path) -> FutureReply:
        def load(reply: FutureReply) -> None:
            if name in self.adapters:
                raise InvalidInput(f"an adapter named {name} is already loaded")
            self.adapters[name] = adapter = read_adapter(folder, self._model.linear_layers)
            if not is_finite(adapter):
                self._diverged.add(adapter)
            reply.set_result({"loaded_adapters": list(self.adapters)})

        return self._submit(load)

    def unload_adapter(self, name: str) -> FutureReply:
        """Remove an adapter's name and cache. Sequences that use the adapter keep it until they finish."""

        def unload(reply: FutureReply) -> None:
            self._runner.forget(self._adapter(name))
            del self.adapters[name]
            reply.set_result({"loaded_adapters": list(self.adapters)})

        return self._submit(unload)

    def flush_cache(self) -> FutureReply:
        """Empty the prefix cache, once earlier requests have finished."""

        def flush(reply: FutureReply) -> None:
            self._flush()
            reply.set_result({})

        return self._submit(flush)

    def lend_weights(self) -> FutureReply:
        """Describe the weights to a trainer. This is queued, so as not to interrupt a graph's capture."""

        def lend(reply: FutureReply) -> None:
            reply.set_result(msgspec.to_builtins(self._model.loan()))

        return self._submit(lend)

    def pause(self, is_paused: bool) -> FutureReply:
        """Stop or go on. Paused sequences give up their cache, and so can go on with other weights."""

        def switch(reply: FutureReply) -> None:
            self._is_paused = is_paused
            for sequence in self._running if is_paused else []:
                self._runner.release(sequence)
            reply.set_result({})

        return self._submit(switch)

    def update_weights(self, folder: Path, version: str | None) -> FutureReply:
        """Replace the weights. Unless paused, earlier requests finish on the old ones."""

        def update(reply: FutureReply) -> None:
            weights = self._model.read_weights(folder)
            self._flush()
            self._model.compute_with(weights)
            prepacking.unpack(self._model)
            self.weight_version = version or self.weight_version
            reply.set_result({})

        return self._submit(update)

    def _flush(self) -> None:
        while self._sequences and not self._is_paused:
            self._step()
        for adapter in (self._base, *self.adapters.values()):
            self._runner.forget(adapter)

    def _submit(self, job: Callable[[FutureReply], None]) -> FutureReply:
        reply: FutureReply = Future()

        def attempt() -> None:
            if reply.set_running_or_notify_cancel():
                try:
                    job(reply)
                except Exception as error:  # A job fails before it changes any state, so serving can go on.
                    kind = ArborError if _is_transient(error) else InvalidInput
                    reply.set_exception(kind(str(error) or repr(error)))

        self._inbox.put(attempt)
        return reply

    def _adapter(self, name: str) -> Adapter:
        if name not in self.adapters:
            raise InvalidInput(f"no adapter named {name} is loaded")
        return self.adapters[name]

    def _check(self, request: GenerateRequest) -> None:
        if min(request.input_ids) < 0 or max(request.input_ids) >= self._model.config.vocab_size:
            raise InvalidInput("input_ids holds an id that is not in the model's vocabulary")
        length = len(request.input_ids) + request.sampling_params.max_new_tokens
        if length > self.capacity:
            raise InvalidInput(f"the request needs {length} tokens, but the cache holds {self.capacity}")

    def _step(self) -> None:
        """One forward pass, and a token for each sequence that is ready for one."""
        running = self._sequences[:MAX_BATCH]
        if running != self._running:
            self._assign_lanes(running)
        ready = self._runner.advance(running) if running else None
        if not ready:
            return
        sequences, logits = ready
        drawn = self._sampler.append_tokens(sequences, logits)
        for sequence in self._stopping.to_check(sequences, drawn):
            self._finish_if_done(sequence)

    def _assign_lanes(self, running: list[Sequence]) -> None:
        for sequence in set(self._running).difference(running):
            self._vacate_lane(sequence)
        for sequence in running:
            if sequence.lane == SPARE_LANE:
                sequence.lane = self._free_lanes.pop()
                self._sampler.begin(sequence)
                self._stopping.begin(sequence)
        self._running = running

    def _vacate_lane(self, sequence: Sequence) -> None:
        if sequence.lane != SPARE_LANE:
            self._runner.release(sequence)
            self._running.remove(sequence)
            self._free_lanes.append(sequence.lane)
            sequence.lane = SPARE_LANE

    def _remove(self, sequence: Sequence) -> None:
        self._vacate_lane(sequence)
        self._sequences.remove(sequence)

    def _finish_if_done(self, sequence: Sequence) -> None:
        sequence.first_token_at = sequence.first_token_at or time.time()
        if not math.isfinite(sequence.logprobs[-1]):
            sequence.reply.set_exception(ArborError(_DIVERGED))
        elif finish_reason := self._stopping.finish_reason(sequence):
            sequence.reply.set_result(self._describe(sequence, finish_reason))
        else:
            if sequence.listen:
                sequence.listen(self._describe(sequence, None))
            return
        self._remove(sequence)

    def _describe(self, sequence: Sequence, finish_reason: dict[str, Any] | None) -> dict[str, Any]:
        """SGLang's reply, without text: all of a sequence's tokens, or in a stream only the newest."""
        new = slice(-1 if sequence.listen else -len(sequence.logprobs), None)
        tokens = sequence.tokens[new].tolist()
        return {
            "output_ids": tokens,
            "meta_info": {
                **sequence.prompt_scores,
                "finish_reason": finish_reason,
                "phases": sequence.phases() if finish_reason else None,
                "cached_tokens": sequence.cached_tokens or 0,
                "weight_version": self.weight_version,
                "output_token_logprobs": list(zip(sequence.logprobs[new], tokens, itertools.repeat(None))),
                "output_top_logprobs": [
                    [(*pair, None) for pair in top] for top in sequence.top_logprobs[new]
                ],
            },
        }
