"""Choosing the worker for a sample: the one that has its prefix, unless another would finish it sooner."""

import bisect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from arbor.protocol.tokens import TOKEN_TYPE, common_prefix, packed
from arbor.sampling.workers.generation import Generation
from arbor.sampling.workers.worker import Worker

# A prefix is computed again only to pass this many times its tokens in a queue. That work delays every other
# sample too, and an agent that changes workers with each small imbalance would pay for it again and again.
_PRICE_OF_RECOMPUTING = 4
# Unrelated prompts share up to this many tokens, such as a template's first, which count for nothing.
_SHARED_BY_CHANCE = 16
# How much of each worker's history is remembered. Prefixes that sequences share count once for each.
_REMEMBERED_BYTES = 2**25
# Each sequence is charged this much more, which keeps the sorted list short.
_ENTRY_BYTES = 2**11
# The weight of the latest reply in the estimate of a reply's length.
_ADAPTATION = 0.02


class _Sequences:
    """Token sequences as sorted bytes, so that the one that shares most with a prompt is next to it."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, sequence: bytes) -> None:
        bisect.insort(self._sorted, sequence)

    def remove(self, sequence: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, sequence)]

    def shared_with(self, prompt: bytes) -> int:
        """The length in tokens of the longest prefix that the prompt has in common with any of these."""
        place, own = bisect.bisect_left(self._sorted, prompt), np.frombuffer(prompt, TOKEN_TYPE)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        return max((common_prefix(own, np.frombuffer(each, TOKEN_TYPE)) for each in neighbours), default=0)


class _Load:
    """What the router knows of one worker: what it is computing, and what it probably has cached."""

    def __init__(self) -> None:
        self.running, self.finished = _Sequences(), _Sequences()
        self.tokens_to_prefill = 0
        self.last_chosen = 0
        # The finished sequences, from the oldest to the newest.
        self._by_age = deque[bytes]()
        self._bytes = 0

    def remember(self, sequence: bytes) -> None:
        self.finished.add(sequence)
        self._by_age.append(sequence)
        self._bytes += len(sequence) + _ENTRY_BYTES
        while self._bytes > _REMEMBERED_BYTES:
            self.finished.remove(oldest := self._by_age.popleft())
            self._bytes -= len(oldest) + _ENTRY_BYTES


class Router:
    def __init__(self) -> None:
        self._loads: WeakKeyDictionary[Worker, _Load] = WeakKeyDictionary()
        self._reply_tokens = 64.0
        self._routed = 0
        # The latest prompt, its weights and its key. A request's choices share the prompt, and come in a row.
        self._latest: tuple[list[int], str, bytes] = [], "", b""

    def _key_of(self, prompt: list[int], weights: str) -> bytes:
        if prompt is not self._latest[0] or weights != self._latest[1]:
            # The weights' name stands for a first token, so that no prefix is shared across versions.
            self._latest = prompt, weights, packed([hash(weights) % 2**31, *prompt])
        return self._latest[2]

    @contextmanager
    def route(self, generation: Generation, weights: str, workers: list[Worker]) -> Iterator[Worker]:
        """Yield the worker that is to sample within the block. Each `weights` has a cache of its own."""
        prompt = self._key_of(generation.prompt, weights)
        loads = {worker: self._loads.setdefault(worker, _Load()) for worker in workers}
        running = {worker: load.running.shared_with(prompt) for worker, load in loads.items()}
        cached = {each: max(running[each], load.finished.shared_with(prompt)) for each, load in loads.items()}
        longest, length = max(cached.values()), len(prompt) // TOKEN_TYPE.itemsize
        # Samples that share a prefix while it is being computed are a group's, and not an episode's turns.
        is_of_a_group = longest in running.values()

        def wait(worker: Worker) -> tuple[float, int, int]:
            load, lacking = loads[worker], longest - cached[worker]
            recomputed = lacking if lacking > min(_SHARED_BY_CHANCE, length // 4) else 0
            queued = load.tokens_to_prefill + len(load.running) * self._reply_tokens
            price = 0 if is_of_a_group and not load.running else _PRICE_OF_RECOMPUTING
            return queued + price * recomputed, recomputed, load.last_chosen

        load = loads[worker := min(workers, key=wait)]
        to_prefill = length - cached[worker]
        load.last_chosen = self._routed = self._routed + 1
        load.running.add(prompt)
        load.tokens_to_prefill += to_prefill
        try:
            yield worker
        finally:
            load.running.remove(prompt)
            load.tokens_to_prefill -= to_prefill
        load.remember(prompt + packed(generation.tokens))
        self._reply_tokens += _ADAPTATION * (len(generation.tokens) - self._reply_tokens)
