"""The Python client. It speaks only HTTP."""

from arbor.client.async_client import AsyncClient, AsyncRun
from arbor.client.client import Client, Run
from arbor.client.types import Feedback, Receipt, RunState, Sample, ToolCall

__all__ = [
    "AsyncClient",
    "AsyncRun",
    "Client",
    "Feedback",
    "Receipt",
    "Run",
    "RunState",
    "Sample",
    "ToolCall",
]
