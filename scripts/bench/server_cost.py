"""The CPU time that the server itself spends on a request."""

import asyncio
import tempfile
from pathlib import Path

import aiohttp

from scripts.bench.workloads import LORA, Workload
from tests import instant_worker
from tests.servers import Server

CLIENTS, REQUESTS_EACH = 256, 8


def milliseconds_per_request(workload: Workload, rounds: int) -> list[float]:
    """Requests go to a live run, so each sample is also stored."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), instant_worker.config()) as server:
        model, figures = server.client.start_run(workload.model, lora_config=LORA).model, []
        bodies = [
            {"model": model, "messages": group.messages, "max_tokens": 24} for group in workload.steps[1]
        ]
        for _ in range(rounds):
            before = sum(server.process.cpu_times()[:2])
            asyncio.run(_crowd(f"{server.url}chat/completions", bodies))
            figures.append(1000 * (sum(server.process.cpu_times()[:2]) - before) / (CLIENTS * REQUESTS_EACH))
    return figures


async def _crowd(url: str, bodies: list[dict[str, object]]) -> None:
    async def client() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            for index in range(REQUESTS_EACH):
                async with http.post(url, json=bodies[index % len(bodies)]) as response:
                    await response.read()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
