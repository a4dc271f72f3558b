"""The Python client. It speaks only HTTP."""

from arbor.client.async_client import AsyncClient, AsyncRun
from arbor.client.client import Client, Run
from arbor.client.types import Receipt, RunState, Sample, ToolCall

__all__ = ["AsyncClient", "AsyncRun", "Client", "Receipt", "Run", "RunState", "Sample", "ToolCall"]
