"""The CPU time that the server itself spends on a request. Requests go to a live run, and so are stored."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp

from scripts.bench.releases import Release
from scripts.bench.workloads import LORA, words_of
from tests import instant_worker
from tests.servers import Server, ok

CLIENTS, REQUESTS_EACH, TURNS = 256, 4, 50
_AGENTS = 64
REQUESTS: dict[str, dict[str, Any]] = {
    "A short request": {"shared": 400},
    "A short request, streamed": {"shared": 400, "stream": True},
    "A request of one line": {"shared": 0},
}

# The URL, the API key and the body.
Call = tuple[str, str, dict[str, Any]]


class CostedServer:
    """A server whose worker answers at once."""

    def __init__(self, server: Server, model: str) -> None:
        self._server, self._words = server, words_of(model)
        self._run_id = ok(server.grpo("initialize", model=model, lora_config=LORA))["job_id"]

    def chats(self, shared: int, **settings: Any) -> float:
        """The milliseconds of a request with `shared` prompt tokens, 40 of its own, and 24 new ones."""
        system = {"role": "system", "content": self._text(shared)}

        def call() -> Call:
            messages = [system, {"role": "user", "content": self._text(40)}]
            body = {"model": self._run_id, "messages": messages, "max_tokens": 24} | settings
            return f"{self._server.url}chat/completions", "none", body

        return self._cost([[call() for _ in range(REQUESTS_EACH)] for _ in range(CLIENTS)])

    def turns(self) -> tuple[float, float]:
        """Each agent has an episode's address and key, eight tools, and a call and its result in a turn."""
        names, route = [f"agent-{random.getrandbits(64)}" for _ in range(_AGENTS)], f"runs/{self._run_id}"
        keys = ok(self._server.http.post(f"{route}/episodes/open", json={"names": names}))["data"]
        root, system = self._server.url.removesuffix("v1/"), {"role": "system", "content": self._text(1000)}
        settings = {"model": "agent", "tools": list(map(self._tool, range(8))), "max_tokens": 24}
        agents = [
            (
                f"{root}{route}/episodes/{name}/v1/chat/completions",
                key,
                settings | {"messages": [system, {"role": "user", "content": self._text(40)}]},
            )
            for name, key in zip(names, keys, strict=True)
        ]
        costs = []
        for turn in range(TURNS):
            costs.append(self._cost([[agent] for agent in agents]))
            for _, _, body in agents:
                body["messages"] += self._call_and_result(f"call-{turn}")
        return costs[0], costs[-1]

    def _tool(self, number: int) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
        function = {"name": f"tool_{number}", "description": self._text(30), "parameters": parameters}
        return {"type": "function", "function": function}

    def _call_and_result(self, call_id: str) -> list[dict[str, Any]]:
        function = {"name": "tool_0", "arguments": json.dumps({"query": self._text(8)})}
        calls = [{"id": call_id, "type": "function", "function": function}]
        return [
            {"role": "assistant", "content": self._text(12), "tool_calls": calls},
            {"role": "tool", "tool_call_id": call_id, "content": self._text(100)},
        ]

    def _text(self, tokens: int) -> str:
        return "".join(random.choices(self._words, k=tokens))

    def _cost(self, clients: list[list[Call]]) -> float:
        clock = (~self._server.process.pid << 3) | 2  # Linux's id for the CPU time of another process.

        async def client(calls: list[Call], http: aiohttp.ClientSession) -> None:
            for url, key, body in calls:
                # OpenAI's SDK sends a count of retries, which has the server hash an episode's requests.
                headers = {"Authorization": f"Bearer {key}", "X-Stainless-Retry-Count": "0"}
                async with http.post(url, json=body, headers=headers) as response:
                    await response.read()

        async def crowd() -> float:
            connections = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(connector=connections, raise_for_status=True) as http:
                # Agents keep their connections open, so making those is no part of a request's cost.
                await asyncio.gather(*(self._connect(http) for _ in clients))
                before = time.clock_gettime(clock)
                await asyncio.gather(*(client(calls, http) for calls in clients))
                return time.clock_gettime(clock) - before

        return 1000 * asyncio.run(crowd()) / sum(map(len, clients))

    async def _connect(self, http: aiohttp.ClientSession) -> None:
        async with http.get(self._server.url.replace("v1/", "health")) as response:
            await response.read()


@contextmanager
def costed_server(release: Release, model: str, folder: Path) -> Iterator[CostedServer]:
    with Server(folder, instant_worker.config(), wrapper=release.wrapper) as server:
        yield CostedServer(server, model)
