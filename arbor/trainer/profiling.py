"""Recording one policy's operations with torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from arbor.errors import InvalidInput
from arbor.protocol.messages import Operation


class Profiler:
    """Records one policy at a time, since torch has a single profiler for a whole process."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        self._file_name = f"rank-{rank}.json.gz"
        self._recording: tuple[str, torch.profiler.profile] | None = None

    def start(self, policy: str) -> None:
        if not self._recording:
            self._recording = policy, torch.profiler.profile(activities=self._activities)
            self._recording[1].start()

    def write(self, policy: str, folder: Path) -> None:
        if not (profile := self.stop(policy)):
            raise InvalidInput("it had no pass, or the trainer was restarted or was profiling another run")
        profile.export_chrome_trace(str(folder / self._file_name))

    def stop(self, policy: str) -> torch.profiler.profile | None:
        if not self._recording or self._recording[0] != policy:
            return None
        _, profile = self._recording
        self._recording = None
        profile.stop()
        return profile

    @contextmanager
    def around(self, operation: Operation) -> Iterator[None]:
        """Label an operation of the policy being profiled, or pause the profiler for another policy's."""
        policy, profile = self._recording or (None, None)
        if policy == operation.policy:
            with torch.profiler.record_function(type(operation).__name__):
                yield
        elif profile:
            profile.toggle_collection_dynamic(False, self._activities)
            try:
                yield
            finally:
                profile.toggle_collection_dynamic(True, self._activities)
        else:
            yield
