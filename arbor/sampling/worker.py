"""Driving one worker process through SGLang's HTTP protocol."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import aiohttp
import msgspec

from arbor.errors import ArborError, ProcessFailed
from arbor.processes.process import Process, free_port
from arbor.processes.waiting import unless

START_SECONDS = 1800
REPLY_SECONDS = 3600
_POLL_SECONDS = 0.1
# How long a broken connection waits for its process's exit to explain it.
_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    seed: int | None = None
    top_logprobs: int = 0

    @property
    def scoring_temperature(self) -> float:
        """Workers leave the logprobs of greedy samples unscaled."""
        return 1.0 if self.temperature < 1e-6 or self.top_k == 1 else self.temperature


class FinishReason(msgspec.Struct):
    type: Literal["stop", "length", "abort"]


class MetaInfo(msgspec.Struct):
    finish_reason: FinishReason
    weight_version: str
    cached_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, str | None]] = msgspec.field(default_factory=list)
    output_top_logprobs: list[list[tuple[float, int, str | None]]] | None = None


class Generation(msgspec.Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo


def generate_body(prompt: list[int], decoding: Decoding, adapter: str | None) -> dict[str, Any]:
    params = {
        "max_new_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "top_k": decoding.top_k,
        "stop": decoding.stop,
        "stop_token_ids": decoding.stop_token_ids,
    }
    return {
        "input_ids": prompt,
        "sampling_params": params if decoding.seed is None else params | {"sampling_seed": decoding.seed},
        "return_logprob": True,
        "top_logprobs_num": decoding.top_logprobs,
        "lora_path": adapter,
    }


class Worker:
    def __init__(self, http: aiohttp.ClientSession, launch: Callable[[int, str], Process]) -> None:
        """`launch` starts the process, given its port and admin key."""
        port, self._key = free_port(), secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{port}"
        self.process = launch(port, self._key)
        self._http = http

    async def wait_until_ready(self) -> None:
        async def poll() -> None:
            # The protocol has no way for a worker to announce itself.
            while True:
                try:
                    async with self._http.get(f"{self.url}/health") as response:
                        if response.ok:
                            return
                except aiohttp.ClientError:
                    pass
                await asyncio.sleep(_POLL_SECONDS)

        await unless(self.process.failure, poll(), START_SECONDS, "starting the worker")

    async def capacity(self) -> int:
        """The most tokens that one sequence can have."""
        return int(msgspec.json.decode(await self._request("GET", "server_info"))["max_total_num_tokens"])

    async def generate(self, prompt: list[int], decoding: Decoding, adapter: str | None) -> Generation:
        reply = await self._request("POST", "generate", generate_body(prompt, decoding, adapter))
        return msgspec.json.decode(reply, type=Generation)

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._request("POST", "load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._request("POST", "unload_lora_adapter", {"lora_name": name})

    async def update_weights(self, folder: Path, version: str) -> None:
        await self._request(
            "POST", "update_weights_from_disk", {"model_path": str(folder), "weight_version": version}
        )

    async def _request(self, method: str, route: str, body: dict[str, Any] | None = None) -> bytes:
        async def exchange() -> bytes:
            headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
            data = body and msgspec.json.encode(body)
            try:
                async with self._http.request(
                    method, f"{self.url}/{route}", data=data, headers=headers
                ) as response:
                    reply = await response.read()
            except aiohttp.ClientError as error:
                await asyncio.sleep(_EXIT_SECONDS)
                raise ProcessFailed(f"the worker does not answer: {error!r}") from None
            if not response.ok:
                raise ArborError(f"the worker refused {route}: {reply.decode(errors='replace')}")
            return reply

        return await unless(self.process.failure, exchange(), REPLY_SECONDS, f"the worker's {route}")
