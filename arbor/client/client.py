"""Sampling from a server, and starting runs on it."""

import asyncio
import os
import warnings
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from arbor.client import bodies
from arbor.client.aliases import AliasOperations
from arbor.client.bodies import Prompt
from arbor.client.connection import ApiRequest, Connection, HttpClients
from arbor.client.holding import id_of_this_process
from arbor.client.operations import Asynchronous, Blocking, operation
from arbor.client.run import AsyncRun, Run, read_state
from arbor.client.samples import Sample
from arbor.client.threads import Foreground
from arbor.config.basics import DEFAULT_URL, Requirement
from arbor.protocol.aliases import AliasState
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.run_state import RunState

T = TypeVar("T")

_CONCURRENT_SAMPLES = 128


class _ClientOperations(AliasOperations):
    def __init__(
        self, base_url: str = DEFAULT_URL, api_key: str | None = None, *, retry_seconds: float = 300
    ) -> None:
        """If a server that has answered before goes down, requests are retried for up to `retry_seconds`."""
        self._connection = Connection(base_url, api_key, retry_seconds)

    @operation
    def sample(
        self, /, model: str, prompt: Prompt, *, episode: str | None = None, **params: Any
    ) -> ApiRequest[list[Sample]]:
        """Complete a user's message, or a list of messages. `params` are OpenAI's, such as `n`."""
        return bodies.sampling(model, prompt, episode, params)

    @operation
    def list_runs(self) -> ApiRequest[list[RunState]]:
        """The states of the user's runs, newest first."""
        return ApiRequest("GET", "runs", lambda reply: list(map(read_state, reply["data"])))

    @operation
    def _state_of(self, job_id: str) -> ApiRequest[RunState]:
        return ApiRequest("GET", f"runs/{quote(job_id, safe='')}", read_state)

    @operation
    def _initialize(self, model: str, options: dict[str, Any], holder: str) -> ApiRequest[RunState]:
        body = {"model": bodies.located(model), **bodies.with_models_located(options), "holder": holder}
        return ApiRequest("POST", "fine_tuning/grpo/initialize", read_state, body)

    @operation
    def _open_session(
        self, model: str, options: dict[str, Any], only_check: bool = False
    ) -> ApiRequest[dict[str, Any]]:
        body = {**bodies.with_models_located(options), "model": bodies.located(model)}
        return ApiRequest("POST", f"sessions?only_check={only_check}", lambda reply: reply, body)

    @operation
    def _request(self, /, method: str, route: str, body: object = None, **headers: str) -> ApiRequest[Any]:
        return ApiRequest(method, route, lambda reply: reply, body, headers)


def _warn_of(state: RunState) -> RunState:
    for warning in state.warnings:
        warnings.warn(warning, stacklevel=3)
    return state


class Client(_ClientOperations, Blocking):
    """A connection to an Arbor server. It can be shared between threads."""

    def __init__(
        self, base_url: str = DEFAULT_URL, api_key: str | None = None, *, retry_seconds: float = 300
    ) -> None:
        super().__init__(base_url, api_key, retry_seconds=retry_seconds)
        self._http = HttpClients(lambda: httpx.Client(**self._connection.http_settings()))

    def sample_many(self, model: str, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        """`sample` for each prompt, all at once, so that the server can batch them."""

        async def sample_all(prompts: list[Prompt]) -> list[list[Sample]]:
            async with self._for_asyncio() as client:
                return await client.sample_many(model, prompts, **params)

        return Foreground().run(sample_all(list(prompts)))

    def start_run(self, model: str, **options: Any) -> Run:
        """Start a GRPO run, and wait until it can sample. The `Run` sends heartbeats while it exists."""
        holder = id_of_this_process()
        return Run(self, _warn_of(self._initialize(model, options, holder)).job_id, holder)

    def get_run(self, job_id: str) -> Run:
        return Run(self, self._state_of(job_id).job_id)

    def promote(
        self,
        name: str,
        model: str | os.PathLike[str],
        tasks: Any = None,
        rollout: Any = None,
        *,
        require: Requirement | None = None,
        **evaluation: Any,
    ) -> AliasState:
        """Serve `model` under the alias `name`. Given `arbor.evaluate`'s arguments, only if it passes."""
        if tasks is None and not (rollout or require or evaluation):
            return self._promote(name, model, None)
        from arbor.client.evaluation.gate import promote_if_passed  # That module imports this one.

        evaluation |= {"tasks": tasks, "rollout": rollout}
        return promote_if_passed(self, name, model, require or "not_worse", evaluation)

    def start_candidate(self, alias: str, **options: Any) -> Run:
        """Start the run that the alias's feedback trains, past and future. It needs no script to go on."""
        return Run(self, _warn_of(self._start_candidate(alias, options)).job_id)

    def close(self) -> None:
        for http in self._http.all:
            http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _for_asyncio(self) -> "AsyncClient":
        client = AsyncClient()
        client._connection = self._connection
        return client

    def _send(self, request: ApiRequest[T]) -> T:
        with self._http.borrowed() as http:
            return self._connection.send(http, request)


class AsyncClient(_ClientOperations, Asynchronous):
    """A connection to an Arbor server, like `Client`, but with methods that are awaited."""

    @cached_property
    def _http(self) -> HttpClients[httpx.AsyncClient]:
        return HttpClients(partial(httpx.AsyncClient, **self._connection.http_settings()))

    async def sample_many(self, model: str, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        room = asyncio.Semaphore(_CONCURRENT_SAMPLES)

        async def sample(prompt: Prompt) -> list[Sample]:
            async with room:
                return await self.sample(model, prompt, **params)

        return await gather_or_cancel(map(sample, prompts))

    async def start_run(self, model: str, **options: Any) -> AsyncRun:
        return await self._start_run(model, options, id_of_this_process())

    async def _start_run(self, model: str, options: dict[str, Any], holder: str) -> AsyncRun:
        return AsyncRun(self, _warn_of(await self._initialize(model, options, holder)).job_id, holder)

    async def get_run(self, job_id: str) -> AsyncRun:
        return AsyncRun(self, (await self._state_of(job_id)).job_id)

    async def promote(self, name: str, model: str | os.PathLike[str], *args: Any, **gate: Any) -> AliasState:
        with Client() as blocking:
            blocking._connection = self._connection
            return await asyncio.to_thread(blocking.promote, name, model, *args, **gate)

    async def start_candidate(self, alias: str, **options: Any) -> AsyncRun:
        return AsyncRun(self, _warn_of(await self._start_candidate(alias, options)).job_id)

    async def close(self) -> None:
        for http in self._http.all:
            await http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, request: ApiRequest[T]) -> T:
        with self._http.borrowed() as http:
            return await self._connection.send_async(http, request)
