"""Recording a function's kernels once, to launch them again without Python."""

from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor


class GraphRecorder:
    def __init__(self, device: torch.device) -> None:
        # Graph capture needs a non-default stream. `side_stream` runs LoRA matmuls in parallel with the rest.
        self._stream, self.side_stream = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def record(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `compute` as a CUDA graph. Any later replay may overwrite the result of a replay."""
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # Graphs never run at once, so they share one memory pool, which is freed with the last graph.
        sibling = next(iter(self._graphs), None)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                compute()  # A first run compiles and tunes the kernels, which a capture cannot do.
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
    """Run `compute`, and raise if it waits for the GPU, since that would break a CUDA graph's capture."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        compute()
    finally:
        torch.cuda.set_sync_debug_mode("default")
