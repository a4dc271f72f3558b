"""`Client` and `Run` for asyncio. Their methods are described there."""

import asyncio
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

import httpx

from arbor.client import calls
from arbor.client.calls import Answers, Metrics, Prompt, Rollout, Score
from arbor.client.connection import CONCURRENT_REQUESTS, Call, Connection
from arbor.client.holding import Hold, id_of_this_process
from arbor.client.threads import gather_or_cancel
from arbor.client.types import Receipt, RunState, Sample
from arbor.config.basics import DEFAULT_URL
from arbor.errors import ArborError, NotFound

T = TypeVar("T")


class AsyncClient:
    def __init__(
        self, base_url: str = DEFAULT_URL, api_key: str | None = None, *, retry_seconds: float = 300
    ) -> None:
        self._connect(Connection(base_url, api_key, retry_seconds))

    @classmethod
    def _over(cls, connection: Connection) -> Self:
        (client := cls.__new__(cls))._connect(connection)
        return client

    def _connect(self, connection: Connection) -> None:
        self._connection, self._http = connection, httpx.AsyncClient(**connection.http_settings())

    async def sample(
        self, model: str, prompt: Prompt, *, episode: str | None = None, **params: Any
    ) -> list[Sample]:
        return await self._make(calls.sample(model, prompt, episode, params))

    async def sample_many(self, model: str, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        room = asyncio.Semaphore(CONCURRENT_REQUESTS)

        async def sample(prompt: Prompt) -> list[Sample]:
            async with room:
                return await self.sample(model, prompt, **params)

        return await gather_or_cancel(map(sample, prompts))

    async def start_run(self, model: str, **options: Any) -> "AsyncRun":
        return await self._start_run(model, options, id_of_this_process())

    async def _start_run(self, model: str, options: dict[str, Any], holder: str) -> "AsyncRun":
        state = await self._make(calls.start_run(model, options, holder))
        for warning in state.warnings:
            warnings.warn(warning, stacklevel=3)
        return AsyncRun(self, state, holder)

    async def get_run(self, job_id: str) -> "AsyncRun":
        return AsyncRun(self, await self._make(calls.get_run(job_id)))

    async def list_runs(self) -> list[RunState]:
        return await self._make(calls.list_runs())

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _make(self, call: Call[T]) -> T:
        return await self._connection.make_async(self._http, call)


class AsyncRun:
    def __init__(self, client: AsyncClient, state: RunState, holder: str | None = None) -> None:
        self._client, self._make = client, client._make
        self.job_id = state.job_id
        self.model = state.current_model
        self._address = {"job_id": self.job_id, "holder": holder}
        self._hold = Hold(client._connection, self.job_id, holder, user=self) if holder else None

    async def sample(self, prompt: Prompt, *, episode: str | None = None, **params: Any) -> list[Sample]:
        return await self._client.sample(self.model, prompt, episode=episode, **params)

    async def sample_many(self, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        return await self._client.sample_many(self.model, prompts, **params)

    async def step(
        self,
        rollouts: Sequence[Rollout],
        rewards: Sequence[Score] | None = None,
        *,
        metrics: Metrics | None = None,
    ) -> Receipt:
        return await self._make(calls.step(self._address, rollouts, rewards, metrics))

    async def status(self) -> RunState:
        return await self._make(calls.get_run(self.job_id))

    async def episode(self, name: str) -> list[dict[str, Any]]:
        return await self._make(calls.episode(self.job_id, name))

    async def add_evaluation(
        self, policy_version: int, metrics: Metrics, answers: Answers | None = None
    ) -> None:
        await self._make(calls.add_evaluation(self.job_id, policy_version, metrics, answers))

    async def evaluations(self) -> dict[int, dict[str, float]]:
        return await self._make(calls.evaluations(self.job_id))

    async def update_model(self) -> RunState:
        return await self._make(calls.command(self._address, "update_model"))

    async def checkpoint(self, name: str, metadata: Mapping[str, Any] | None = None) -> str:
        return await self._make(calls.checkpoint(self._address, name, metadata))

    async def terminate(self) -> RunState:
        return await self._make(calls.command(self._address, "terminate"))

    async def cancel(self) -> RunState:
        return await self._make(calls.command(self._address, "cancel"))

    async def delete(self) -> int:
        return await self._make(calls.delete(self.job_id))

    async def delete_checkpoint(self, name: str) -> int:
        return await self._make(calls.delete(self.job_id, name))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if not (await self.status())._was_given_up:
                await self._make(calls.command(self._address, "terminate", error))
        except ArborError as refusal:
            if error is None and refusal.code != NotFound.code:
                raise
