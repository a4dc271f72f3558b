"""Recording a function's kernels once, to launch them again without Python."""

from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor


class GraphRecorder:
    def __init__(self, device: torch.device) -> None:
        # A capture cannot use the default stream. The other is for work that may run beside the rest.
        self._stream, self.side_stream = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def record(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`compute` also runs twice. A replay's result lasts only until any graph is replayed again."""
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # Graphs that never run at once can share their memory, which goes with the last of them.
        sibling = next(iter(self._graphs), None)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                compute()  # Kernels are compiled and tuned at their first call.
                _require_no_sync(compute)
                pool = sibling.pool() if sibling else None
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    result = compute()
        finally:
            main.wait_stream(self._stream)
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _require_no_sync(compute: Callable[[], Tensor]) -> None:
    """Raises if it waits for the device. Within a capture, that would leave torch in a broken state."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        compute()
    finally:
        torch.cuda.set_sync_debug_mode("default")
