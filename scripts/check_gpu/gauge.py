"""The device memory that a server's workers and trainer hold together, seen from outside them."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import torch

from scripts.check_gpu.card import Card
from tests.servers import Server

# torch keeps what it has taken of a GPU until an operation ends, so readings this far apart find the peak.
_SECONDS_APART = {True: 0.01, False: 0.2}


class Gauge:
    def __init__(self, card: Card, server: Server) -> None:
        """The server must not have started a worker yet. Other programs on the GPU must hold steady."""
        self._is_gpu, self._server = card.is_gpu, server
        self._free = torch.cuda.mem_get_info(0)[0] if card.is_gpu else 0

    def read(self) -> int:
        if self._is_gpu:
            return self._free - torch.cuda.mem_get_info(0)[0]
        return sum(map(_share_of_memory, [*self._server.workers(), *self._server.children("arbor.trainer")]))

    @contextmanager
    def watching(self) -> Iterator[Callable[[], int]]:
        """Gives a function that returns the block's highest reading, once the block has ended."""
        done = threading.Event()

        def watch() -> int:
            peak = 0
            while not done.wait(_SECONDS_APART[self._is_gpu]):
                peak = max(peak, self.read())
            return peak

        with ThreadPoolExecutor(1) as thread:
            try:
                yield thread.submit(watch).result
            finally:
                done.set()


def _share_of_memory(process: psutil.Process) -> int:
    """The proportional set size counts shared pages once. Only Linux has it."""
    with suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return 0
