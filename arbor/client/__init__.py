"""The Python client. It speaks only HTTP."""

from arbor.client.client import Client, Run
from arbor.client.types import Receipt, RunState, Sample

__all__ = ["Client", "Receipt", "Run", "RunState", "Sample"]
